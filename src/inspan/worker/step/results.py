"""A step that the device may still be working on, and what it comes to."""

from dataclasses import dataclass

from inspan.core.protocol.step import StepResult
from inspan.kernels.step import REJECTED
from inspan.worker.step.rows import Rows
from inspan.worker.step.scores import DrawScores, PromptScores
from inspan.worker.step.transfer import Download


@dataclass
class PendingResult:
    """Only the rank that samples has `rows`."""

    download: Download
    rows: Rows | None = None
    scores: DrawScores | None = None
    prompt_scores: PromptScores | None = None

    def result(self) -> StepResult:
        lists, rows = self.download.lists(), self.rows
        if rows is None:
            return StepResult([])
        spans = zip(rows.first_draws.tolist(), (rows.draws * rows.yields).tolist(), strict=True)
        tokens = [[t for t in lists[0][at : at + count] if t != REJECTED] for at, count in spans]
        result = StepResult(
            tokens,
            self.scores.by_row(tokens) if self.scores else {},
            self.prompt_scores.by_row() if self.prompt_scores else {},
        )
        for matches in lists[1:]:
            result.checked = (rows.draws - 1).tolist()
            result.matches = [matches[slot] for slot in rows.slots.tolist()]
        return result

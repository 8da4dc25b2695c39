"""Log-probabilities of tokens: those just sampled, and those of a prompt."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inspan.core.protocol.request import TokenLogprobs
from inspan.core.protocol.step import StepPlan
from inspan.worker.step.rows import Ints, Rows
from inspan.worker.step.transfer import Download, upload

_SLICE_TOKENS = 128  # a whole step's logits would take gigabytes, which the cache has


def _score(logprobs: Tensor, tokens: Tensor, top_count: int) -> list[Tensor]:
    """The fields of TokenLogprobs, with an entry for each token."""
    chosen = logprobs.gather(1, tokens.clamp(0, logprobs.shape[1] - 1).long()[:, None])
    top = logprobs.topk(top_count, dim=1)
    return [chosen[:, 0], (logprobs > chosen).sum(dim=1) + 1, top.indices, top.values]


def _unpack(fields: Sequence[list[Any]], top_counts: Sequence[int]) -> list[TokenLogprobs]:
    """What `_score` made, once it is on the host, with each token's top list cut to its count."""
    return [
        TokenLogprobs(logprob, rank, top_tokens[:count], top_logprobs[:count])
        for count, logprob, rank, top_tokens, top_logprobs in zip(top_counts, *fields, strict=True)
    ]


class DrawScores:
    """Of drawn tokens, from their logits as they were before any edit."""

    _download: Download

    def __init__(self, logits: Tensor, rows: Ints, top_counts: Ints) -> None:
        """For each row of logits: the plan's row, and how many top tokens (-1 for no scores)."""
        wanted = np.flatnonzero(top_counts >= 0).astype(np.int32)
        self._rows, self._top_counts = rows[wanted].tolist(), top_counts[wanted].tolist()
        if self._rows:
            (self._wanted,) = upload([wanted], logits.device)
            self._logprobs = logits.index_select(0, self._wanted).log_softmax(dim=1)

    def settle(self, tokens: Tensor) -> None:
        if self._rows:
            fields = _score(self._logprobs, tokens[self._wanted], max(self._top_counts))
            self._download = Download(fields, tokens.device)
            del self._logprobs

    def by_row(self, kept: list[list[int]]) -> dict[int, list[TokenLogprobs]]:
        scores = _unpack(self._download.lists(), self._top_counts) if self._rows else []
        by_row: dict[int, list[TokenLogprobs]] = {row: [] for row in self._rows}
        for row, one in zip(self._rows, scores, strict=True):
            if len(by_row[row]) < len(kept[row]):
                by_row[row].append(one)
        return by_row


class PromptScores:
    """For one step: each computed prompt token's logits score the prompt token after it."""

    _download: Download

    def __init__(
        self, plan: StepPlan, rows: Rows, known_tokens: Sequence[Ints], torch_device: torch.device
    ) -> None:
        self._torch_device = torch_device
        self._top_counts = plan.scored_rows
        targets = [
            known_tokens[plan.slots[row]][plan.starts[row] + 1 :][: plan.counts[row]]
            for row in plan.scored_rows
        ]
        self._lengths = list(map(len, targets))
        firsts = rows.firsts
        sources = [
            np.arange(firsts[row], firsts[row] + length)
            for row, length in zip(plan.scored_rows, self._lengths, strict=True)
        ]
        arrays = [np.concatenate(parts, dtype=np.int32) for parts in (sources, targets)]
        self._sources, self._targets = upload(arrays, torch_device)

    def compute(self, stream: Tensor, head: Callable[[Tensor], Tensor | None]) -> None:
        """Every rank of the stage runs the head, and the one that gets the logits scores them."""
        most = max(self._top_counts.values())
        slices = []
        for sources, targets in zip(
            self._sources.split(_SLICE_TOKENS), self._targets.split(_SLICE_TOKENS), strict=True
        ):
            if (logits := head(stream.index_select(0, sources))) is not None:
                slices.append(_score(logits.log_softmax(1), targets, most))
        fields = [torch.cat(parts) for parts in zip(*slices, strict=True)]
        self._download = Download(fields, self._torch_device)

    def by_row(self) -> dict[int, list[TokenLogprobs]]:
        counts = np.repeat(list(self._top_counts.values()), self._lengths).tolist()
        scores = _unpack(self._download.lists(), counts)
        ends = np.cumsum(self._lengths).tolist()
        return {
            row: scores[end - length : end]
            for row, length, end in zip(self._top_counts, self._lengths, ends, strict=True)
        }

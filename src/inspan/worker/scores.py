"""Log-probabilities of tokens: those just sampled, and those of a prompt."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inspan.core.request import TokenLogprobs
from inspan.core.step import StepPlan
from inspan.kernels.paged_cache import Ints, Rows
from inspan.worker.transfer import Download, upload

_SLICE_TOKENS = 128  # a whole step's logits would take gigabytes, which the cache has


def score(logprobs: Tensor, tokens: Tensor, top_count: int) -> list[Tensor]:
    """The fields of TokenLogprobs, with an entry for each token."""
    chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
    top = logprobs.topk(top_count, dim=1)
    return [chosen[:, 0], (logprobs > chosen).sum(dim=1) + 1, top.indices, top.values]


def unpack(fields: Sequence[list[Any]], top_counts: Sequence[int]) -> list[TokenLogprobs]:
    """What `score` made, once it is on the host, with each token's top list cut to its count."""
    return [
        TokenLogprobs(logprob, rank, top_tokens[:count], top_logprobs[:count])
        for count, logprob, rank, top_tokens, top_logprobs in zip(top_counts, *fields, strict=True)
    ]


class PromptScores:
    """For one step: each computed prompt token's logits score the prompt token after it."""

    _download: Download

    def __init__(
        self, plan: StepPlan, rows: Rows, known_tokens: Sequence[Ints], place: torch.device
    ) -> None:
        self._place = place
        self._top_counts = plan.scored_rows
        targets = [
            known_tokens[plan.slots[row]][plan.starts[row] + 1 :][: plan.counts[row]]
            for row in plan.scored_rows
        ]
        self._lengths = list(map(len, targets))
        firsts = rows.first_tokens
        sources = [
            np.arange(firsts[row], firsts[row] + length)
            for row, length in zip(plan.scored_rows, self._lengths, strict=True)
        ]
        arrays = [np.concatenate(parts, dtype=np.int32) for parts in (sources, targets)]
        self._sources, self._targets = upload(arrays, place)

    def compute(self, stream: Tensor, head: Callable[[Tensor], Tensor], leads: bool) -> None:
        """Every rank of the stage runs the head, and the one that `leads` keeps the scores."""
        most = max(self._top_counts.values())
        slices = []
        for sources, targets in zip(
            self._sources.split(_SLICE_TOKENS), self._targets.split(_SLICE_TOKENS), strict=True
        ):
            logits = head(stream.index_select(0, sources))
            if leads:
                slices.append(score(logits.log_softmax(1, dtype=torch.float32), targets, most))
        fields = [torch.cat(parts) for parts in zip(*slices, strict=True)]
        self._download = Download(fields, self._place)

    def by_row(self) -> dict[int, list[TokenLogprobs]]:
        counts = np.repeat(list(self._top_counts.values()), self._lengths).tolist()
        scores = unpack(self._download.lists(), counts)
        ends = np.cumsum(self._lengths).tolist()
        return {
            row: scores[end - length : end]
            for row, length, end in zip(self._top_counts, self._lengths, ends, strict=True)
        }

"""From a step's logits to its tokens, under each slot's sampling settings."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.request import Sampling
from inspan.core.step import Admission, Masks, StepResult
from inspan.kernels.gumbel import noise_keys
from inspan.kernels.paged_cache import Ints, Rows
from inspan.kernels.penalties import IN_PROMPT
from inspan.kernels.sample import Draws
from inspan.kernels.token_mask import mask_words
from inspan.worker.device import Device
from inspan.worker.scores import PromptScores, score, unpack
from inspan.worker.transfer import Download, upload

_NO_PENALTIES = (1.0, 0.0, 0.0)


@dataclass
class PendingResult:
    """A step that the device may still be working on."""

    download: Download
    yields: list[bool] = field(default_factory=list)  # empty on a rank that does not sample
    top_counts: dict[int, int] = field(default_factory=dict)  # for each row that wants logprobs
    prompt_scores: PromptScores | None = None

    def result(self) -> StepResult:
        tokens, *scores = self.download.lists() or [[]]
        rows = zip(tokens, self.yields, strict=True)
        result = StepResult([[token] if yields else [] for token, yields in rows])
        if scores:
            scored = zip(self.top_counts, unpack(scores, [*self.top_counts.values()]), strict=True)
            result.logprobs = {row: [one] for row, one in scored}
        if self.prompt_scores:
            result.prompt_logprobs = self.prompt_scores.by_row()
        return result


@dataclass
class _Bias:
    """Additions to a slot's logits, for tokens at positions below `end`."""

    tokens: Ints
    amounts: NDArray[np.float32]
    end: int


class Sampler:
    def __init__(self, device: Device, slots: int, vocab_size: int, last_tokens: Tensor) -> None:
        self._kernels = device.kernels
        self._place = device.place
        self._vocab_size = vocab_size
        self._last_tokens = last_tokens
        self._seeds = np.zeros(slots, np.uint64)
        self._top_k = np.zeros(slots, np.int32)
        self._shaping = np.zeros((slots, 3), np.float32)
        self._strengths = np.zeros((slots, 3), np.float32)
        self._top_counts = np.full(slots, -1, np.int32)
        self._is_penalised = np.zeros(slots, bool)
        self._is_biased = np.zeros(slots, bool)
        self._biases: list[list[_Bias]] = [[] for _ in range(slots)]
        self._allowed: dict[int, bytes] = {}  # a mask for each slot that has `allowed_tokens`
        self._history = torch.empty(slots, vocab_size, dtype=torch.int32, device=device.place)

    def admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        self._seeds[slot] = sampling.seed
        self._top_k[slot] = sampling.top_k if sampling.top_k < self._vocab_size else 0
        self._shaping[slot] = sampling.temperature, sampling.top_p, sampling.min_p
        self._top_counts[slot] = -1 if sampling.logprobs is None else sampling.logprobs
        self._biases[slot] = _biases(sampling, admission.prompt_length)
        self._is_biased[slot] = bool(self._biases[slot])
        self._allowed.pop(slot, None)
        if sampling.allowed_tokens:
            self._allowed[slot] = _mask_of(sampling.allowed_tokens, self._vocab_size)
        strengths = (
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        self._strengths[slot] = strengths
        self._is_penalised[slot] = strengths != _NO_PENALTIES
        if self._is_penalised[slot]:
            self._restore_history(admission)

    def sample(
        self, logits: Tensor, rows: Rows, yields: NDArray[np.bool_], masks: Masks | None
    ) -> tuple[Tensor, PendingResult]:
        """Each row's token, on the device and on its way. `logits` is overwritten."""
        slots, positions = rows.slots, rows.starts + rows.counts
        scored = np.flatnonzero(yields & (self._top_counts[slots] >= 0)).astype(np.int32)
        biased = np.flatnonzero(yields & self._is_biased[slots])
        penalised = np.flatnonzero(yields & self._is_penalised[slots]).astype(np.int32)

        if len(scored):
            (scored_rows,) = upload([scored], self._place)
            logprobs = logits.index_select(0, scored_rows).log_softmax(dim=1)
        if len(biased):
            self._apply_biases(logits, biased, slots, positions)
        if len(penalised):
            arrays = [penalised, slots[penalised], self._strengths[slots[penalised]]]
            penalised_rows, penalised_slots, strengths = upload(arrays, self._place)
            self._kernels.apply_penalties(
                logits, penalised_rows, penalised_slots, strengths, self._history
            )
        if masks and masks.bits:
            self._apply_masks(logits, masks)
        if self._allowed:
            self._keep_allowed(logits, slots)

        keys = noise_keys(self._seeds[slots], positions)
        draws = Draws(*upload([slots, keys, self._top_k[slots], self._shaping[slots]], self._place))
        tokens = self._kernels.sample(logits, draws, self._last_tokens)

        if len(penalised):
            self._history[penalised_slots, tokens[penalised_rows]] += 1
        top_counts = dict(
            zip(scored.tolist(), self._top_counts[slots[scored]].tolist(), strict=True)
        )
        outputs = [tokens]
        if top_counts:
            outputs += score(logprobs, tokens[scored_rows], max(top_counts.values()))
        return tokens, PendingResult(Download(outputs, self._place), yields.tolist(), top_counts)

    def rehearse(self, logits: Tensor) -> None:
        """Call each kernel on one row, using none of its results, which may not exist."""
        slot = np.zeros(1, np.int32)
        arrays = [slot, np.zeros((1, 2), np.int32), slot, self._shaping[slot]]
        draws = Draws(*upload(arrays, self._place))
        self._kernels.apply_penalties(
            logits[:1], draws.slots, draws.slots, draws.shaping, self._history
        )
        self._apply_masks(logits, Masks([bytes(4 * mask_words(self._vocab_size))], [[0]]))
        self._kernels.sample(logits[:1], draws, self._last_tokens)

    def _restore_history(self, admission: Admission) -> None:
        tokens = np.array(admission.tokens)
        history = np.bincount(tokens[admission.prompt_length :], minlength=self._vocab_size)
        history[tokens[: admission.prompt_length]] |= IN_PROMPT
        self._history[admission.slot] = upload([history.astype(np.int32)], self._place)[0]

    def _apply_masks(self, logits: Tensor, masks: Masks) -> None:
        arrays = [
            np.concatenate(masks.rows, dtype=np.int32),
            np.arange(len(masks.rows), dtype=np.int32).repeat(list(map(len, masks.rows))),
            np.frombuffer(b"".join(masks.bits), np.int32).reshape(len(masks.bits), -1),
        ]
        self._kernels.apply_masks(logits, *upload(arrays, self._place))

    def _keep_allowed(self, logits: Tensor, slots: Ints) -> None:
        rows: dict[bytes, list[int]] = {}
        for row, slot in enumerate(slots.tolist()):
            if mask := self._allowed.get(slot):
                rows.setdefault(mask, []).append(row)
        if rows:
            self._apply_masks(logits, Masks(list(rows), list(rows.values())))

    def _apply_biases(
        self, logits: Tensor, rows: NDArray[np.intp], slots: Ints, positions: Ints
    ) -> None:
        active = [
            (row, bias)
            for row in rows.tolist()
            for bias in self._biases[slots[row]]
            if positions[row] < bias.end
        ]
        if active:
            arrays = [
                np.concatenate([np.full_like(bias.tokens, row) for row, bias in active]),
                np.concatenate([bias.tokens for _, bias in active]),
                np.concatenate([bias.amounts for _, bias in active]),
            ]
            bias_rows, tokens, amounts = upload(arrays, self._place)
            logits.view(-1).index_add_(0, bias_rows.long() * self._vocab_size + tokens, amounts)


def _mask_of(tokens: frozenset[int], vocab_size: int) -> bytes:
    bits = np.zeros(32 * mask_words(vocab_size), bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").tobytes()


def _biases(sampling: Sampling, prompt_length: int) -> list[_Bias]:
    banned = dict.fromkeys(sampling.stop_tokens if sampling.min_tokens else (), -np.inf)
    return [
        _Bias(np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32), end)
        for bias, end in [
            (sampling.logit_bias, np.iinfo(np.int32).max),
            (banned, prompt_length + sampling.min_tokens),
        ]
        if bias
    ]

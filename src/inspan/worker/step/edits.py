"""What a request's biases, penalties and masks do to its logits, on the rank that samples."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import Admission
from inspan.kernels.sampling.penalties import MOST_USES
from inspan.kernels.sampling.token_mask import mask_words
from inspan.kernels.suite import Kernels
from inspan.worker.step.bad_words import BadWords
from inspan.worker.step.rows import Ints
from inspan.worker.step.transfer import upload

_NO_PENALTIES = (1.0, 0.0, 0.0)


class _Bias(NamedTuple):
    """Additions to the logits of tokens at positions below `end`."""

    tokens: Ints
    amounts: NDArray[np.float32]
    end: int


def needs_edits(sampling: Sampling) -> bool:
    is_biased = sampling.logit_bias or (sampling.min_tokens and sampling.stop_tokens)
    is_masked = sampling.allowed_tokens or sampling.bad_words
    return bool(is_biased or is_masked or _strengths(sampling) != _NO_PENALTIES)


class LogitEdits:
    """In each method, `slots` has an entry for each row of the logits."""

    def __init__(
        self, kernels: Kernels, slots: int, vocab_size: int, torch_device: torch.device
    ) -> None:
        self._kernels = kernels
        self._torch_device = torch_device
        self._vocab_size = vocab_size
        self._strengths = np.zeros((slots, 3), np.float32)
        self._is_penalised = np.zeros(slots, bool)
        self._biases: list[list[_Bias]] = [[] for _ in range(slots)]
        self._allowed = [b""] * slots  # a mask for each slot that has `allowed_tokens`
        self._bad_words = BadWords(slots, torch_device)
        self._history = torch.empty(slots, vocab_size, dtype=torch.int16, device=torch_device)

    def admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        self._biases[slot] = _biases(sampling, admission.prompt_length)
        self._allowed[slot] = _mask_of(sampling.allowed_tokens, self._vocab_size)
        self._bad_words.admit(admission)
        self._strengths[slot] = _strengths(sampling)
        self._is_penalised[slot] = _strengths(sampling) != _NO_PENALTIES
        if self._is_penalised[slot]:
            tokens = np.array(admission.tokens)
            uses = np.bincount(tokens[admission.prompt_length :], minlength=self._vocab_size)
            history = 2 * uses.clip(max=MOST_USES).astype(np.int32)
            history[tokens[: admission.prompt_length]] |= 1
            self._history[slot] = upload([history], self._torch_device)[0]

    def apply(
        self,
        logits: Tensor,
        slots: Ints,
        positions: Tensor,
        tokens: Callable[[], Tensor],
        drafts: Tensor,
        masks: dict[bytes, list[int]],
    ) -> None:
        """Each row follows its token at its position, and its `drafts`. `masks` name their rows."""
        self._add_biases(logits, slots, positions)
        if len(rows := np.flatnonzero(self._is_penalised[slots]).astype(np.int32)):
            arrays = [rows, slots[rows], self._strengths[slots[rows]]]
            own, own_slots, strengths = upload(arrays, self._torch_device)
            self._kernels.apply_penalties(
                logits, own, own_slots, strengths, drafts[own], self._history
            )
        self._bad_words.apply(logits, slots, positions, tokens)
        allowed = defaultdict(list)
        for row, slot in enumerate(slots.tolist()):
            if self._allowed[slot]:
                allowed[self._allowed[slot]].append(row)
        for rows_by_mask in filter(None, (masks, allowed)):
            self._apply_masks(logits, rows_by_mask)

    def remember(self, tokens: Tensor, slots: Ints) -> None:
        """Count the tokens that were drawn and kept."""
        if len(rows := np.flatnonzero(self._is_penalised[slots]).astype(np.int32)):
            own_rows, own_slots = upload([rows, slots[rows]], self._torch_device)
            drawn, history = tokens[own_rows], self._history.view(-1)
            cells = own_slots.long() * self._vocab_size + drawn.clamp(0, self._vocab_size - 1)
            counts = (drawn >= 0) & (history[cells] < 2 * MOST_USES)
            history.index_add_(0, cells, 2 * counts.short())

    def _apply_masks(self, logits: Tensor, masks: dict[bytes, list[int]]) -> None:
        arrays = [
            np.concatenate(list(masks.values()), dtype=np.int32),
            np.arange(len(masks), dtype=np.int32).repeat(list(map(len, masks.values()))),
            np.frombuffer(b"".join(masks), np.int32).reshape(len(masks), -1),
        ]
        self._kernels.apply_masks(logits, *upload(arrays, self._torch_device))

    def _add_biases(self, logits: Tensor, slots: Ints, positions: Tensor) -> None:
        own = [
            (row, bias) for row, slot in enumerate(slots.tolist()) for bias in self._biases[slot]
        ]
        if own:
            arrays = [
                np.concatenate([np.full_like(bias.tokens, row) for row, bias in own]),
                np.concatenate([np.full_like(bias.tokens, bias.end - 1) for _, bias in own]),
                np.concatenate([bias.tokens for _, bias in own]),
                np.concatenate([bias.amounts for _, bias in own]),
            ]
            rows, ends, tokens, amounts = upload(arrays, self._torch_device)
            amounts = amounts.masked_fill(positions[rows] >= ends, 0)
            logits.view(-1).index_add_(0, rows.long() * self._vocab_size + tokens, amounts)


def _strengths(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _mask_of(tokens: frozenset[int], vocab_size: int) -> bytes:
    if not tokens:
        return b""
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

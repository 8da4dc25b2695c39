"""Keeping a row from the last token of a word that its request has banned."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from inspan.core.protocol.request import LONGEST_BAD_WORD
from inspan.core.protocol.step import Admission
from inspan.worker.step.rows import Ints
from inspan.worker.step.transfer import upload

_RING = 2 * LONGEST_BAD_WORD  # a row's drafts are fewer than a word's tokens
_ANY = -1
_PENALTY = -1e9  # finite, so that a token can still be drawn if a mask leaves no other


@dataclass(eq=False)
class _Words:
    backwards: Tensor  # [words, tokens]: each from its last token, padded with _ANY


class BadWords:
    """Only the device knows a slot's latest tokens, so it keeps them in a ring, by position.

    A draft that was wrong is overwritten before any row reads it. A prompt's tokens are left out.
    """

    def __init__(self, slots: int, torch_device: torch.device) -> None:
        self._torch_device = torch_device
        self._rings = torch.empty(slots, _RING, dtype=torch.int32, device=torch_device)
        self._prompt_lengths = np.zeros(slots, np.int32)
        self._words: list[_Words | None] = [None] * slots
        self._shared: WeakValueDictionary[object, _Words] = WeakValueDictionary()

    def admit(self, admission: Admission) -> None:
        slot, words = admission.slot, admission.sampling.bad_words
        self._words[slot] = self._uploaded(words) if words else None
        if words:
            self._prompt_lengths[slot] = admission.prompt_length
            ring, end = np.zeros(_RING, np.int32), len(admission.tokens)
            ring[np.arange(max(end - _RING, 0), end) % _RING] = admission.tokens[-_RING:]
            self._rings[slot] = upload([ring], self._torch_device)[0]

    def apply(
        self, logits: Tensor, slots: Ints, positions: Tensor, tokens: Callable[[], Tensor]
    ) -> None:
        """Each row of `logits` follows its entry of `tokens`, which is at that position."""
        rows_by_words = defaultdict(list)
        for row, slot in enumerate(slots.tolist()):
            if words := self._words[slot]:
                rows_by_words[words].append(row)
        for words, own in rows_by_words.items():
            arrays = [np.array(own, np.int32), slots[own], self._prompt_lengths[slots[own]]]
            rows, own_slots, starts = (one[:, None] for one in upload(arrays, self._torch_device))
            self._rings[own_slots, positions[rows] % _RING] = tokens()[rows]
            lasts, earlier = words.backwards[:, 0], words.backwards[:, 1:]
            back = positions[rows] - torch.arange(earlier.shape[1], device=self._torch_device)
            recent = self._rings[own_slots, back % _RING].masked_fill(back < starts, _ANY)
            is_next = ((earlier == recent[:, None]) | (earlier == _ANY)).all(2)
            cells = rows.long() * logits.shape[1] + lasts
            logits.view(-1).index_add_(0, cells.flatten(), is_next.flatten() * _PENALTY)

    def _uploaded(self, words: tuple[tuple[int, ...], ...]) -> _Words:
        if not (known := self._shared.get(words)):
            table = np.full((len(words), max(map(len, words))), _ANY, np.int32)
            for row, word in zip(table, words, strict=True):
                row[: len(word)] = word[::-1]
            self._shared[words] = known = _Words(*upload([table], self._torch_device))
        return known

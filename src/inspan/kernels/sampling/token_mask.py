"""Forbidding tokens: where a mask's bit is clear, the logit becomes minus infinity.

`masks` is int32. Token t is bit t % 32 of word t // 32.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inspan.kernels.toolchain import ceil_div, jit, launch, tl

_BLOCK = 2048


def mask_words(vocab_size: int) -> int:
    return ceil_div(vocab_size, 32)


def reference(logits: Tensor, rows: Tensor, choices: Tensor, masks: Tensor) -> None:
    """Row `rows[i]` of `logits` gets the mask `choices[i]`, in place."""
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device)
    forbidden = (bits & 1).flatten(1)[:, : logits.shape[1]] == 0
    logits[rows] = logits[rows].masked_fill_(forbidden[choices], -math.inf)


def apply_masks(logits: Tensor, rows: Tensor, choices: Tensor, masks: Tensor) -> None:
    vocab = logits.shape[1]
    launch(
        _apply_masks,
        (len(rows), ceil_div(vocab, _BLOCK)),
        *(logits, rows, choices, masks, vocab, mask_words(vocab), _BLOCK),
    )


@jit()
def _apply_masks(
    logits: tl.tensor,
    rows: tl.tensor,
    choices: tl.tensor,
    masks: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    words = tl.load(masks + tl.load(choices + entry) * WORDS + tokens // 32, inside, other=0)
    forbidden = ((words >> (tokens % 32)) & 1) == 0
    pointers = logits + tl.load(rows + entry).to(tl.int64) * VOCAB + tokens
    tl.store(pointers, tl.full((BLOCK,), float("-inf"), tl.float32), inside & forbidden)

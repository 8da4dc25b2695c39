"""The repetition, frequency and presence penalties, applied to some rows of logits in place.

`history[slot, token]` is twice the token's count in that slot's output, plus one if the prompt has
it. It is int16, so a count stops at MOST_USES.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.toolchain import ceil_div, jit, launch, tl

MOST_USES = 16_000
_BLOCK = 2048


def reference(
    logits: Tensor, rows: Tensor, slots: Tensor, strengths: Tensor, drafts: Tensor, history: Tensor
) -> None:
    """Each of `rows` has `strengths` (repetition, frequency, presence), and `drafts`: tokens that
    came before it but are not in the history yet, padded with -1.
    """
    repetition, frequency, presence = strengths[:, :, None].unbind(1)
    values, seen = logits[rows], history[slots]
    seen.scatter_add_(1, drafts.clamp(min=0).long(), 2 * (drafts >= 0).to(seen.dtype))
    damped = torch.where(values > 0, values / repetition, values * repetition)
    uses = seen // 2
    logits[rows] = torch.where(seen > 0, damped, values) - frequency * uses - presence * (uses > 0)


def apply_penalties(
    logits: Tensor, rows: Tensor, slots: Tensor, strengths: Tensor, drafts: Tensor, history: Tensor
) -> None:
    vocab = logits.shape[1]
    launch(
        _apply_penalties,
        (len(rows), ceil_div(vocab, _BLOCK)),
        *(logits, rows, slots, strengths, drafts, history, vocab, drafts.shape[1], _BLOCK),
    )


@jit()
def _apply_penalties(
    logits: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    strengths: tl.tensor,
    drafts: tl.tensor,
    history: tl.tensor,
    VOCAB: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    pointers = logits + tl.load(rows + entry).to(tl.int64) * VOCAB + tokens
    values = tl.load(pointers, inside, other=0.0)
    seen = tl.load(history + tl.load(slots + entry).to(tl.int64) * VOCAB + tokens, inside, other=0)
    seen = seen.to(tl.int32)
    for draft in range(DRAFTS):
        seen += tl.where(tokens == tl.load(drafts + entry * DRAFTS + draft), 2, 0)
    repetition = tl.load(strengths + entry * 3)
    frequency = tl.load(strengths + entry * 3 + 1)
    presence = tl.load(strengths + entry * 3 + 2)
    damped = tl.where(values > 0, values / repetition, values * repetition)
    uses = seen // 2
    values = tl.where(seen > 0, damped, values) - frequency * uses - presence * (uses > 0)
    tl.store(pointers, values, inside & (seen > 0))

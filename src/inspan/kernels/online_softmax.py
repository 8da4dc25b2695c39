"""The inner step that both attention kernels share."""

from __future__ import annotations

import math

from inspan.kernels.toolchain import jit, tl


def score_scale(head_size: int) -> float:
    """Scores are kept in base two, which the hardware raises directly."""
    return math.log2(math.e) / math.sqrt(head_size)


@jit()
def attend_to_tile(
    query: tl.tensor,
    state: tl.tensor,
    cache: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    visible_ends: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    begin: tl.tensor = None,
    visible_begins: tl.tensor = None,
) -> tl.tensor:
    """Fold the keys from position `start` into (weighted values, top score, total weight).

    With MASKED, nothing from `end` on is read, and query i sees only keys below visible_ends[i].
    A window also bounds them from below, with `begin` and `visible_begins`.
    """
    weighted, top, total = state
    keys, values, page_row, kv_head = cache
    positions = start + tl.arange(0, TILE_KEYS)
    dims = tl.arange(0, query.shape[1])[None, :]
    readable = dims < HEAD_SIZE
    if MASKED:
        readable = readable & (positions < end)[:, None]
    if begin is not None:
        readable = readable & (positions >= begin)[:, None]
    if PAGE_SIZE % TILE_KEYS == 0:
        pages = tl.load(page_row + start // PAGE_SIZE)
    elif MASKED:
        pages = tl.load(page_row + positions // PAGE_SIZE, positions < end, other=0)
    else:
        pages = tl.load(page_row + positions // PAGE_SIZE)
    cells = (pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE_SIZE + positions % PAGE_SIZE
    offsets = cells[:, None] * HEAD_SIZE + dims

    key = tl.load(keys + offsets, readable, other=0.0)
    value = tl.load(values + offsets, readable, other=0.0)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if MASKED:
        scores = tl.where(positions[None, :] < visible_ends[:, None], scores, float("-inf"))
    if begin is not None:
        scores = tl.where(positions[None, :] >= visible_begins[:, None], scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    if begin is not None:
        new_top = tl.maximum(new_top, -1e30)  # a query may have seen no key yet
    weights = tl.exp2(scores * SCALE - new_top[:, None])
    fade = tl.exp2(top - new_top)
    weighted = tl.dot(
        weights.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee"
    )
    return weighted, new_top, total * fade + tl.sum(weights, 1)


@jit()
def empty_state(query: tl.tensor) -> tl.tensor:
    return (
        tl.zeros(query.shape, tl.float32),
        tl.full((query.shape[0],), float("-inf"), tl.float32),
        tl.zeros((query.shape[0],), tl.float32),
    )

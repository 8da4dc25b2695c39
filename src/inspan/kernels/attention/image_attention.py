"""Attention in which every patch of an image sees every other."""

from __future__ import annotations

import torch
from torch import Tensor

from inspan.kernels.attention.online_softmax import attend_to_tile, empty_state, score_scale
from inspan.kernels.toolchain import ceil_div, jit, launch, padded, target, tl


def image_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [patches, heads, head size], and some of the heads of one contiguous tensor."""
    count, heads, head_size = queries.shape
    assert queries.stride() == keys.stride() == values.stride()
    out = queries.new_empty(queries.shape)
    # To `attend_to_tile`, each patch is a page of one key.
    pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    tile_queries = 64 if queries.element_size() == 2 else 32
    launch(
        _attend_to_patches,
        (ceil_div(count, tile_queries), heads),
        *(queries, keys, values, pages, out, count, len(keys)),
        SCALE=score_scale(head_size),
        STORED_HEADS=keys.stride(0) // head_size,
        HEAD_SIZE=head_size,
        TILE_QUERIES=tile_queries,
        TILE_KEYS=16,
        TILE_DIMS=max(padded(head_size), 16),
        num_warps=target().warps(256),
        num_stages=1,
    )
    return out


@jit("count", "patches")
def _attend_to_patches(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    patches: tl.tensor,
    SCALE: tl.constexpr,
    STORED_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    patch = tl.program_id(0) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)[:, None]
    head, dims = tl.program_id(1), tl.arange(0, TILE_DIMS)[None, :]
    inside = (patch < count) & (dims < HEAD_SIZE)
    query = tl.load(queries + (patch * STORED_HEADS + head) * HEAD_SIZE + dims, inside, other=0.0)
    state, ends = empty_state(query), tl.zeros((TILE_QUERIES,), tl.int32) + patches
    for start in range(0, patches, TILE_KEYS):
        state = attend_to_tile(
            query, state, (keys, values, pages, head), start, patches, ends,
            SCALE, STORED_HEADS, HEAD_SIZE, 1, TILE_KEYS, CAP=0.0, MASKED=True,
        )  # fmt: skip
    cells = (patch * tl.num_programs(1) + head) * HEAD_SIZE + dims
    tl.store(out + cells, state[0] / state[2][:, None], inside)

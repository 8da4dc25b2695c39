"""An encoder's attention: texts lie end to end, and each token sees all of its own text."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from inspan.kernels.toolchain import ceil_div, jit, launch, padded, target, tl


@dataclass(frozen=True, eq=False)
class TextSpans:
    firsts: Tensor  # int32, like `lengths`
    lengths: Tensor
    host_lengths: list[int]


def reference(queries: Tensor, keys: Tensor, values: Tensor, spans: TextSpans) -> Tensor:
    """Each is [tokens, heads, head size], with the same strides."""
    each = (x.transpose(0, 1)[None].split(spans.host_lengths, 2) for x in (queries, keys, values))
    mixed = [scaled_dot_product_attention(*text) for text in zip(*each, strict=True)]
    return torch.cat([text[0].transpose(0, 1) for text in mixed])


def text_attention(queries: Tensor, keys: Tensor, values: Tensor, spans: TextSpans) -> Tensor:
    _, heads, head_size = queries.shape
    assert queries.stride() == keys.stride() == values.stride()
    out = queries.new_empty(queries.shape)
    is_roomy = queries.element_size() == 2 and head_size <= 128 and not target().rdna
    tile_queries, tile_keys = (64, 64) if is_roomy else (32, 16)
    launch(
        _attend_within_texts,
        (len(spans.host_lengths), ceil_div(max(spans.host_lengths), tile_queries), heads),
        *(queries, keys, values, spans.firsts, spans.lengths, out),
        SCALE=math.log2(math.e) / math.sqrt(head_size),
        STRIDE=queries.stride(0),
        HEAD_SIZE=head_size,
        TILE_QUERIES=tile_queries,
        TILE_KEYS=tile_keys,
        TILE_DIMS=max(padded(head_size), 16),
        num_warps=target().warps(128),
        num_stages=2 if target().hopper else 1,
    )
    return out


@jit()
def _attend_within_texts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    text, skipped, head = tl.program_id(0), tl.program_id(1) * TILE_QUERIES, tl.program_id(2)
    length = tl.load(lengths + text)
    if skipped >= length:
        return
    first = tl.load(firsts + text).to(tl.int64)
    origin, dims = first * STRIDE + head * HEAD_SIZE, tl.arange(0, TILE_DIMS)[None, :]
    token = skipped + tl.arange(0, TILE_QUERIES)[:, None]
    inside = (token < length) & (dims < HEAD_SIZE)
    query = tl.load(queries + origin + (token * STRIDE + dims), inside, other=0.0)
    weighted = tl.zeros((TILE_QUERIES, TILE_DIMS), tl.float32)
    top = tl.full((TILE_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    for start in range(0, length, TILE_KEYS):
        seen = start + tl.arange(0, TILE_KEYS)
        cells = seen[:, None] * STRIDE + dims
        readable = (seen[:, None] < length) & (dims < HEAD_SIZE)
        key = tl.load(keys + origin + cells, readable, other=0.0)
        value = tl.load(values + origin + cells, readable, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
        scores = tl.where(seen[None, :] < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weighted = tl.dot(
            shares.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee"
        )
        top, total = new_top, total * fade + tl.sum(shares, 1)
    heads = tl.num_programs(2)
    target_cells = (first * heads + head) * HEAD_SIZE + (token * heads * HEAD_SIZE + dims)
    tl.store(out + target_cells, weighted / total[:, None], inside)

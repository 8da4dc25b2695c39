"""What comes before latent attention: the latent's norm, the rope, and the cache write."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import fp8
from inspan.kernels import norm as rms
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.fp8 import narrow
from inspan.kernels.norm import Norm
from inspan.kernels.toolchain import await_inputs, jit, launch, padded, tl


class LatentRope(NamedTuple):
    table: Tensor  # [positions, rotary size] in float32: cosines, then sines
    interleaved: bool  # whether neighbours turn together, or the two halves
    norm: Norm  # of the latent


def reference(
    queries: Tensor, keys: Tensor, layout: AttentionLayout, rope: LatentRope, cache: Tensor
) -> Tensor:
    """Cache `keys`, and return the rotary `queries` turned: [tokens, heads, rotary size].

    A key is a latent and then a rotary part, and `cache` is [pages, page size, that]. Whatever has
    turned lies in halves.
    """
    cos, sin = rope.table[layout.rope_positions, None].chunk(2, dim=-1)

    def turn(x: Tensor) -> Tensor:
        low, high = (x[..., ::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    size = len(rope.norm.weight)
    latents = rms.reference(keys[:, :size].float(), None, rope.norm)
    keys = torch.cat([latents, turn(keys[:, None, size:])[:, 0]], dim=1)
    if cache.itemsize == 1:  # as bytes, since not every build of PyTorch indexes fp8
        keys, cache = fp8.as_bytes(fp8.reference(keys, cache.dtype)), fp8.as_bytes(cache)
    real = layout.slot_mapping >= 0
    cache.flatten(0, 1)[layout.slot_mapping[real]] = keys[real].to(cache.dtype)
    return turn(queries).to(queries.dtype)


def store_latents(
    queries: Tensor, keys: Tensor, layout: AttentionLayout, rope: LatentRope, cache: Tensor
) -> Tensor:
    tokens, heads, rotary = queries.shape
    out, latent = queries.new_empty(queries.shape), len(rope.norm.weight)
    launch(
        _store_latents,
        (tokens,),
        *(queries, keys, layout.rope_positions, layout.slot_mapping, rope.table),
        *(rope.norm.weight, rope.norm.eps, fp8.as_bytes(cache) if cache.itemsize == 1 else cache),
        *(out, queries.stride(0), queries.stride(1), keys.stride(0)),
        INTERLEAVED=rope.interleaved,
        HEADS=heads,
        LATENT=latent,
        PAIRS=rotary // 2,
        TILE_HEADS=padded(heads),
        TILE_LATENT=padded(latent),
        TILE_PAIRS=padded(rotary // 2),
    )
    return out


@jit()
def _write(cells: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if cells.dtype.element_ty.primitive_bitwidth == 8:
        tl.store(cells, narrow(values, cells.dtype.element_ty), inside)
    else:
        tl.store(cells, values, inside)


@jit()
def _turned(
    vectors: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    cos, sin = angles
    first = vectors + pairs * (2 if INTERLEAVED else 1)
    low = tl.load(first, inside, other=0.0).to(tl.float32)
    high = tl.load(first + (1 if INTERLEAVED else PAIRS), inside, other=0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@jit()
def _store_latents(
    queries: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    table: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims, pairs = tl.arange(0, TILE_LATENT), tl.arange(0, TILE_PAIRS)[None, :]
    turns = pairs < PAIRS
    row = table + tl.load(positions + token).to(tl.int64) * (2 * PAIRS) + pairs
    angles = tl.load(row, turns, other=0.0), tl.load(row + PAIRS, turns, other=0.0)
    gain = tl.load(gains + dims, dims < LATENT, other=0.0).to(tl.float32)
    place = tl.load(slot_mapping + token).to(tl.int64)
    await_inputs(OVERLAP)

    key, cell = keys + token * key_stride, cache + place * (LATENT + 2 * PAIRS)
    latent = tl.load(key + dims, dims < LATENT, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * gain
    _write(cell + dims, latent, (dims < LATENT) & (place >= 0))
    key_low, key_high = _turned(key + LATENT, pairs, turns, angles, PAIRS, INTERLEAVED)
    _write(cell + LATENT + pairs, key_low, turns & (place >= 0))
    _write(cell + LATENT + PAIRS + pairs, key_high, turns & (place >= 0))

    heads = tl.arange(0, TILE_HEADS)[:, None]
    inside = turns & (heads < HEADS)
    own = queries + token * query_stride + heads * head_stride
    low, high = _turned(own, pairs, inside, angles, PAIRS, INTERLEAVED)
    cells = out + (token * HEADS + heads) * (2 * PAIRS) + pairs
    tl.store(cells, low, inside)
    tl.store(cells + PAIRS, high, inside)

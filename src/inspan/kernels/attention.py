"""Causal attention over the paged cache."""

import math

import torch
from torch import Tensor

from inspan.kernels import fp8
from inspan.kernels.decode_attention import decode_attention
from inspan.kernels.paged_cache import NO_EXTRAS, AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.prefill_attention import prefill_attention
from inspan.kernels.toolchain import ceil_div


def reference(
    queries: Tensor, cache: LayerCache, layout: AttentionLayout, extras: HeadExtras = NO_EXTRAS
) -> Tensor:
    """[tokens, heads, head size] in and out. The step's own keys are already in the cache."""
    out = queries.new_empty(queries.shape)
    page_size = cache.keys.shape[2]
    columns = (column.tolist() for column in (*layout.rows, layout.rows.first_tokens))
    for slot, start, count, first in zip(*columns, strict=True):
        end, tokens = start + count, slice(first, first + count)
        window = layout.window or end
        begin = max(start + 1 - window, 0)
        pages = layout.page_table[slot, begin // page_size : ceil_div(end, page_size)]
        seen = slice(begin % page_size, begin % page_size + end - begin)
        keys = _gather(cache.keys, cache.key_scale, pages, queries.dtype)[:, :, seen]
        values = _gather(cache.values, cache.value_scale, pages, queries.dtype)[:, :, seen]
        is_plain = layout.visible_ends is None and start == 0 and end <= window
        visible = None
        if extras.sinks is not None or (count > 1 and not is_plain):
            positions = torch.arange(begin, end, device=out.device)
            own = positions[start - begin :, None]
            ends = own + 1 if layout.visible_ends is None else layout.visible_ends[tokens, None]
            visible = (positions > own - window) & (positions < ends)
            if extras.sinks is not None:
                keys, values, visible = _with_sinks(keys, values, visible, extras.sinks)
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            queries[None, tokens].transpose(1, 2),
            keys,
            values,
            attn_mask=visible,
            is_causal=count > 1 and visible is None,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return out if extras.gates is None else out.mul_(extras.gates.sigmoid())


def _gather(part: Tensor, scale: float, pages: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, KV heads, positions, head size]."""
    if part.dtype.itemsize == 1:
        held = fp8.as_bytes(part)[pages].view(part.dtype).float() * scale
    else:
        held = part[pages]
    return held.to(dtype).transpose(0, 1).flatten(1, 2)[None]


def _with_sinks(
    keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a key and a value of zeros, and makes a mask that gives that key each head's score."""
    keys, values = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
    mask = keys.new_zeros(1, len(sinks), len(visible), keys.shape[2])
    mask[..., :-1].masked_fill_(~visible, -math.inf)
    mask[..., -1] = sinks[:, None]
    return keys, values, mask


def paged_attention(
    queries: Tensor, cache: LayerCache, layout: AttentionLayout, extras: HeadExtras = NO_EXTRAS
) -> Tensor:
    out = queries.new_empty(queries.shape)
    if len(layout.pieces):
        decode_attention(queries, cache, layout, extras, out)
    if len(layout.tiles):
        prefill_attention(queries, cache, layout, extras, out)
    return out

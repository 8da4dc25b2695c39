"""Causal attention over the paged cache."""

import torch
from torch import Tensor

from inspan.kernels.decode_attention import decode_attention
from inspan.kernels.paged_cache import AttentionLayout, LayerCache
from inspan.kernels.prefill_attention import prefill_attention
from inspan.kernels.toolchain import ceil_div


def reference(queries: Tensor, cache: LayerCache, layout: AttentionLayout) -> Tensor:
    """[tokens, heads, head size] in and out. The step's own keys are already in the cache."""
    out = queries.new_empty(queries.shape)
    attend_rows(queries, cache, layout, out, first_row=0)
    return out


def attend_rows(
    queries: Tensor, cache: LayerCache, layout: AttentionLayout, out: Tensor, first_row: int
) -> None:
    _, kv_heads, page_size, head_size = cache.keys.shape
    columns = (column[first_row:].tolist() for column in (*layout.rows, layout.rows.first_tokens))
    for slot, start, count, first in zip(*columns, strict=True):
        end = start + count
        window = layout.window or end
        begin = max(start + 1 - window, 0)
        pages = layout.page_table[slot, begin // page_size : ceil_div(end, page_size)]
        seen = slice(begin % page_size, begin % page_size + end - begin)
        keys, values = (
            part[pages].transpose(0, 1).reshape(1, kv_heads, -1, head_size)[:, :, seen]
            for part in cache
        )
        visible = None
        if count > 1 and (start or end > window):
            visible = torch.ones(count, end - begin, dtype=torch.bool, device=out.device)
            visible.tril_(start - begin).triu_(start - begin + 1 - window)
        out[first : first + count] = torch.nn.functional.scaled_dot_product_attention(
            queries[None, first : first + count].transpose(1, 2),
            keys.to(queries.dtype),
            values.to(queries.dtype),
            attn_mask=visible,
            is_causal=count > 1 and visible is None,
            enable_gqa=True,
        )[0].transpose(0, 1)


def paged_attention(queries: Tensor, cache: LayerCache, layout: AttentionLayout) -> Tensor:
    out = queries.new_empty(queries.shape)
    if len(layout.pieces):
        decode_attention(queries, cache, layout, out)
    if len(layout.tiles):
        prefill_attention(queries, cache, layout, out)
    return out

"""Causal attention over the paged cache."""

import math

import torch
from torch import Tensor

from inspan.kernels import fp8
from inspan.kernels.attention.decode_attention import decode_attention, takes_wide_programs
from inspan.kernels.attention.paged_cache import (
    NO_EXTRAS,
    AttentionLayout,
    HeadExtras,
    LayerCache,
    WorkLists,
)
from inspan.kernels.attention.pieces import bundle_for, cut_budget, plan_bundles, plan_pieces
from inspan.kernels.attention.prefill_attention import prefill_attention, tile_queries
from inspan.kernels.attention.rope import Rope, rope_and_cache, rope_operands, split_heads
from inspan.kernels.step import Step, cut_rows
from inspan.kernels.toolchain import ceil_div


def reference(
    queries: Tensor, cache: LayerCache, layout: AttentionLayout, extras: HeadExtras = NO_EXTRAS
) -> Tensor:
    """[tokens, heads, head size] in and out. The step's own keys are already in the cache."""
    out = queries.new_empty(queries.shape)
    page_size = cache.keys.shape[2]
    for first, count, slot, start in layout.rows.tolist():
        end, tokens = start + count, slice(first, first + count)
        window = layout.window or end
        begin = max(start + 1 - window, 0)
        pages = layout.page_table[slot, begin // page_size : ceil_div(end, page_size)]
        seen = slice(begin % page_size, begin % page_size + end - begin)
        keys = _gather(cache.keys, cache.key_scale, pages, queries.dtype)[:, :, seen]
        values = _gather(cache.values, cache.value_scale, pages, queries.dtype)[:, :, seen]
        is_plain = layout.visible_ends is None and start == 0 and end <= window
        visible = None
        if extras.sinks is not None or extras.cap or (count > 1 and not is_plain):
            positions = torch.arange(begin, end, device=out.device)
            own = positions[start - begin :, None]
            ends = own + 1 if layout.visible_ends is None else layout.visible_ends[tokens, None]
            visible = (positions > own - window) & (positions < ends)
        own_queries = queries[None, tokens].transpose(1, 2)
        if visible is not None and (extras.sinks is not None or extras.cap):
            out[tokens] = _by_hand(own_queries, keys, values, visible, extras)[0].transpose(0, 1)
            continue
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            own_queries,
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


def _by_hand(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, extras: HeadExtras
) -> Tensor:
    """For what PyTorch's attention does not take: sinks, and a cap."""
    _, heads, count, head_size = queries.shape
    keys, values = (part.repeat_interleave(heads // part.shape[1], 1) for part in (keys, values))
    scores = (queries * head_size**-0.5 @ keys.mT).float()
    if extras.cap:
        scores = extras.cap * (scores / extras.cap).tanh()
    scores.masked_fill_(~visible, -math.inf)
    if extras.sinks is not None:
        scores = torch.cat([scores, extras.sinks[:, None, None].expand(1, -1, count, 1)], dim=3)
    return torch.matmul(scores.softmax(3)[..., : keys.shape[2]].to(values.dtype), values)


def plan_reference(*_: object) -> None:
    """Only the Triton kernels take work lists."""


def plan_attention(
    step: Step,
    cache: LayerCache,
    dtype: torch.dtype,
    window: int,
    processors: int,
    heads: int = 0,
    drafts: int = 0,
) -> WorkLists:
    """Without the number of `heads`, each draft reads the cache for itself."""
    _, kv_heads, _, head_size = cache.keys.shape
    is_wide = takes_wide_programs(len(step.tokens), cache)
    budget = cut_budget(processors // 2 if is_wide else processors, kv_heads)
    bundle = bundle_for(heads // kv_heads, drafts) if heads and len(step.tokens) > 1 else 1
    sizes = plan_bundles(step, bundle)
    pieces, merges = plan_pieces(step.decoding_slots, step.positions, budget, window, sizes, bundle)
    size = tile_queries(head_size, dtype, cache.keys.dtype) if len(step.prompts) else 1
    return WorkLists(pieces, merges, cut_rows(step.prompts, size, len(step.tokens)), bundle)


def paged_attention(
    queries: Tensor, cache: LayerCache, layout: AttentionLayout, extras: HeadExtras = NO_EXTRAS
) -> Tensor:
    out, work = queries.new_empty(queries.shape), layout.work_lists
    assert work
    if len(work.pieces):
        decode_attention(queries, cache, layout, work, extras, out)
    if len(work.tiles):
        prefill_attention(queries, cache, layout, work.tiles, extras, out)
    return out


def rope_and_attend(
    qkv: Tensor,
    positions: Tensor,
    rope: Rope,
    cache: LayerCache,
    layout: AttentionLayout,
    extras: HeadExtras = NO_EXTRAS,
) -> Tensor:
    """`rope_and_cache`, then attention. For a lone token one launch does both."""
    work = layout.work_lists
    assert work
    if len(qkv) > 1 or len(work.tiles) or cache.is_fp8 or extras.cap:
        queries = rope_and_cache(qkv, positions, layout.slot_mapping, rope, cache)
        return paged_attention(queries, cache, layout, extras)
    queries, _ = split_heads(qkv, rope, cache)
    out, operands = (
        queries.new_empty(queries.shape),
        rope_operands(rope, positions, layout.slot_mapping),
    )
    decode_attention(queries, cache, layout, work, extras, out, operands)
    return out

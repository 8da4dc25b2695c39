"""The cache's layout, and how a step's rows lie in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.settings import KvCacheDtype
from inspan.kernels.step import Step
from inspan.kernels.toolchain import ceil_div, jit, launch, tl

_BLOCK = 256


class LayerCache(NamedTuple):
    """Both are [pages, KV heads, page size, head size], and hold garbage until written."""

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0  # for fp8 alone: a key is what is stored, times this
    value_scale: float = 1.0

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype.itemsize == 1


def cache_dtype(setting: KvCacheDtype, model_dtype: torch.dtype) -> torch.dtype:
    if setting == "auto":
        return model_dtype
    return torch.float8_e5m2 if setting == "fp8_e5m2" else torch.float8_e4m3fn


class HeadExtras(NamedTuple):
    """What some models' attention takes beside the queries."""

    gates: Tensor | None = None  # laid out as the queries; the output is times their sigmoid
    sinks: Tensor | None = None  # [heads] in float32: the score of a key whose value is zero
    cap: float = 0.0  # if any, a key's score s becomes cap × tanh(s / cap)


NO_EXTRAS = HeadExtras()


@dataclass
class AttentionLayout:
    rows: Tensor  # the step's
    page_table: Tensor  # [slots, pages]
    slot_mapping: Tensor  # for each token: page × page size + offset, or -1 for padding
    rope_positions: Tensor  # [tokens], or [tokens, axes]
    window: int = 0  # if any: a query sees only so many keys, its own the last, and reads no other
    # For each token, if some see ahead within their row: the position after its last key.
    visible_ends: Tensor | None = None
    work_lists: WorkLists | None = None


class WorkLists(NamedTuple):
    """For the Triton kernels."""

    pieces: Tensor  # see decode_attention
    merges: Tensor
    tiles: Tensor  # see prefill_attention
    bundle: int = 1  # the most tokens that share a piece


def map_slots_reference(step: Step, page_table: Tensor, page_size: int) -> Tensor:
    pages = page_table[step.slots, step.positions // page_size]
    return (pages * page_size + step.positions % page_size).masked_fill_(step.slots < 0, -1)


def map_slots(step: Step, page_table: Tensor, page_size: int) -> Tensor:
    out, tokens = torch.empty_like(step.slots), len(step.slots)
    launch(
        _map_slots,
        (ceil_div(tokens, _BLOCK),),
        *(step.slots, step.positions, page_table, out, tokens, page_table.stride(0)),
        *(page_size, _BLOCK),
    )
    return out


@jit("count", "table_stride")
def _map_slots(
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + tokens, tokens < count, other=-1).to(tl.int64)
    position = tl.load(positions + tokens, slot >= 0, other=0)
    page = tl.load(page_table + slot * table_stride + position // PAGE_SIZE, slot >= 0, other=0)
    place = tl.where(slot >= 0, page * PAGE_SIZE + position % PAGE_SIZE, -1)
    tl.store(out + tokens, place, tokens < count)

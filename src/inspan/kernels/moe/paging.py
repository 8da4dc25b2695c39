"""Bringing a layer's experts from host memory into slots on the card, without the host's help.

`plan` decides what a step must load and what gives way, and `gather` reads that over the bus.
Every slot always holds an expert. What finds no slot goes to a stage, which all layers share.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels.toolchain import await_inputs, ceil_div, jit, launch, padded, target, tl

# An expert's merit counts the steps that used it, each fading by half in 22 steps.
_USE, _FADE = 1 << 14, 5
_PAIRS_BLOCK = 16
_CHUNK_WORDS = 2048
_PROGRAMS = 32  # on an H100, half as many fill the bus, and the other processors go on computing


class Residence(NamedTuple):
    """Where one layer's experts are. All are int32."""

    slots: Tensor  # [held]: each one's slot, or -1
    staged: Tensor  # [held]: its own number if this step has it on the stage, or -1
    merits: Tensor  # [held]
    loads: Tensor  # [1 + held]: how many this step loads, and then which

    @classmethod
    def of_first(cls, slots: int, held: int, device: torch.device) -> Residence:
        """With each of the first experts in the slot of its number."""
        rows = [*range(slots), *[-1] * (held - slots)], [-1] * held, [0] * held, [0] * (1 + held)
        return cls(*(torch.tensor(row, dtype=torch.int32).to(device) for row in rows))


class Plane(NamedTuple):
    """One tensor of a layer's experts: where it begins in three buffers of bytes."""

    each: int  # an expert's bytes
    in_host: int
    in_cache: int
    in_stage: int


class Buffers:
    def __init__(self, host: Tensor, cache: Tensor, stage: Tensor, planes: Sequence[Plane]) -> None:
        self.bytes = host, cache, stage
        self.planes = planes
        is_aligned = all(size % 16 == 0 for plane in planes for size in plane)
        self.run, unit = (4, 16) if is_aligned else (1, 1)  # the words and bytes of one load
        self.words = [one.view(torch.int32) if is_aligned else one for one in self.bytes]
        chunks = (ceil_div(plane.each // unit * self.run, _CHUNK_WORDS) for plane in planes)
        self.first_chunks = [0, *accumulate(chunks)]
        rows = [
            [first, *(size // unit for size in plane)]
            for first, plane in zip(self.first_chunks, planes, strict=False)
        ]
        self.table = torch.tensor(rows).to(stage.device)


def plan_reference(chosen: Tensor | None, residence: Residence, totals: Tensor) -> None:
    """Missing experts take the slots of those of least merit that the step does not need.

    `chosen` is `Pairs.experts`. Without it, all that have no slot are to be staged.
    `totals` counts the experts that were found, and those that were not.
    """
    slots, merits = residence.slots.tolist(), residence.merits.tolist()
    every = range(len(slots))
    needed = set(every) if chosen is None else set(chosen.flatten().tolist()) - {-1}
    missing = [expert for expert in sorted(needed) if slots[expert] < 0]
    if chosen is not None:
        merits = [old - (old >> _FADE) + _USE * (at in needed) for at, old in enumerate(merits)]
        idle = [expert for expert in every if slots[expert] >= 0 and expert not in needed]
        for expert, victim in zip(missing, sorted(idle, key=merits.__getitem__), strict=False):
            slots[expert], slots[victim] = slots[victim], -1
    staged = [expert if expert in needed and slots[expert] < 0 else -1 for expert in every]
    loads = [len(missing), *missing]
    for tensor, values in zip(residence, (slots, staged, merits, loads), strict=True):
        tensor[: len(values)] = torch.tensor(values)
    totals += totals.new_tensor([len(needed) - len(missing), len(missing)])


def gather_reference(buffers: Buffers, residence: Residence, planes: range) -> None:
    (host, cache, stage), slots = buffers.bytes, residence.slots.tolist()
    count, *loads = residence.loads.tolist()
    for expert in loads[:count]:
        for each, in_host, in_cache, in_stage in buffers.planes[planes.start : planes.stop]:
            is_cached = slots[expert] >= 0
            at = in_cache + slots[expert] * each if is_cached else in_stage + expert * each
            source = host.narrow(0, in_host + expert * each, each)
            (cache if is_cached else stage).narrow(0, at, each).copy_(source)


def plan(chosen: Tensor | None, residence: Residence, totals: Tensor) -> None:
    held = len(residence.slots)
    launch(
        _plan,
        (1,),
        *(chosen, *residence, totals, 0 if chosen is None else chosen.numel()),
        HELD=held,
        USE=_USE,
        FADE=_FADE,
        TILE=padded(held),
        BLOCK=_PAIRS_BLOCK,
        num_warps=1,
    )


def gather(buffers: Buffers, residence: Residence, planes: range) -> None:
    first, stop = buffers.first_chunks[planes.start], buffers.first_chunks[planes.stop]
    launch(
        _gather,
        (_PROGRAMS,),
        *(*buffers.words, buffers.table, residence.slots, residence.loads, first, stop - first),
        PLANES=len(buffers.planes),
        TILE_PLANES=padded(len(buffers.planes)),
        RUN=buffers.run,
        BLOCK=_CHUNK_WORDS,
        num_warps=target().warps(128),
    )


@jit("pairs")
def _plan(
    chosen: tl.tensor,
    slots: tl.tensor,
    staged: tl.tensor,
    merits: tl.tensor,
    loads: tl.tensor,
    totals: tl.tensor,
    pairs: tl.tensor,
    HELD: tl.constexpr,
    USE: tl.constexpr,
    FADE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    NEVER: tl.constexpr = 2**31 - 1
    experts, both = tl.arange(0, TILE), tl.arange(0, 2)
    inside = experts < HELD
    await_inputs(OVERLAP)
    own = tl.load(slots + experts, inside, other=-1)
    merit = tl.load(merits + experts, inside, other=0)
    before = tl.load(totals + both)
    needed = inside.to(tl.int32)
    if chosen is not None:
        needed = tl.zeros((TILE,), tl.int32)
        for start in range(0, pairs, BLOCK):
            pair = start + tl.arange(0, BLOCK)
            wanted = tl.load(chosen + pair, pair < pairs, other=-1)
            needed |= tl.max((wanted[:, None] == experts[None, :]).to(tl.int32), 0)
    is_missing = (needed > 0) & (own < 0)
    turn = tl.cumsum(is_missing.to(tl.int32), 0)
    misses = tl.max(turn)
    if chosen is not None:
        merit += needed * USE - (merit >> FADE)
        is_idle = (own >= 0) & (needed == 0)
        ranks = tl.where(is_idle, merit * TILE + experts, NEVER)
        for swap in range(tl.minimum(misses, tl.sum(is_idle.to(tl.int32)))):
            is_victim = ranks == tl.min(ranks)
            slot = tl.max(tl.where(is_victim, own, -1))
            own = tl.where(is_victim, -1, tl.where(is_missing & (turn == swap + 1), slot, own))
            ranks = tl.where(is_victim, NEVER, ranks)
    tl.debug_barrier()  # every thread has read the old values before one replaces them
    tl.store(slots + experts, own, inside)
    tl.store(merits + experts, merit, inside)
    tl.store(staged + experts, tl.where(is_missing & (own < 0), experts, -1), inside)
    tl.store(loads, misses)
    tl.store(loads + turn, experts, is_missing)
    tl.store(totals + both, before + tl.where(both == 0, tl.sum(needed) - misses, misses))


@jit("first", "chunks")
def _gather(
    host: tl.tensor,
    cache: tl.tensor,
    stage: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    loads: tl.tensor,
    first: tl.tensor,
    chunks: tl.tensor,
    PLANES: tl.constexpr,
    TILE_PLANES: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    planes = tl.arange(0, TILE_PLANES)
    first_chunks = tl.load(table + 5 * planes, planes < PLANES, other=2**31 - 1)
    await_inputs(OVERLAP)
    for task in range(tl.program_id(0), tl.load(loads) * chunks, tl.num_programs(0)):
        expert, chunk = tl.load(loads + 1 + task // chunks), first + task % chunks
        plane = table + 5 * (tl.sum((first_chunks <= chunk).to(tl.int32)) - 1)
        each, slot = tl.load(plane + 1), tl.load(slots + expert)
        words = (chunk - tl.load(plane)) * BLOCK + tl.arange(0, BLOCK)
        inside = words < each * RUN
        values = tl.load(host + (tl.load(plane + 2) + expert * each) * RUN + words, inside)
        if slot >= 0:
            tl.store(cache + (tl.load(plane + 3) + slot * each) * RUN + words, values, inside)
        else:
            tl.store(stage + (tl.load(plane + 4) + expert * each) * RUN + words, values, inside)

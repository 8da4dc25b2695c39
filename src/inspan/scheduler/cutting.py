"""Cutting a model among unequal ranks, so that they hold the most and wait the least. Pure.

A cut must first have room for a useful context. After that, what counts is the time of its slowest
stage, and on GPUs the cube root of its cache.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from inspan.core.model.spec import BorrowedAttentionSpec, ModelSpec
from inspan.core.protocol.cuts import BlockCost, Cuts, Measured, deal
from inspan.core.protocol.messages import Opened
from inspan.core.protocol.pools import StepLimits
from inspan.core.settings import Settings

_USEFUL_CONTEXT = 16384
_PARTS_A_RANK = 12  # so that two ranks can have 3:1, 2:1 or 5:3
_LIKE_SPEEDS = 1.2  # nearer than this may be noise
_LIKE_ROOMS = 1.1
_WORTH_UNEVEN = 1.1
_CPU_HANDICAP = 16  # beside a GPU, since a CPU trails far more on prompts than on one token


class RankFacts(NamedTuple):
    device: Opened
    room: int  # for weights and the cache
    measured: Measured


class _Stage(NamedTuple):
    speeds: list[float]
    rooms: list[int]
    layers: list[list[BlockCost]]  # all of the model's, in this stage's types
    ends: list[BlockCost]  # the embedding or the head, if it has one


def are_alike(devices: Sequence[Opened], rooms: Sequence[int]) -> bool:
    """Then the cut is even, and nothing need be measured."""
    return len({device.name for device in devices}) == 1 and _within(rooms, _LIKE_ROOMS)


def stage_edges(spec: ModelSpec) -> list[int]:
    """The layers before which a stage may begin, and the end."""
    barred = set(range(1, len(spec.vision.deepstack) if spec.vision else 0))
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, BorrowedAttentionSpec):
            barred.update(range(layer.mixer.lender + 1, index + 1))
    return [edge for edge in range(len(spec.layers) + 1) if edge not in barred]


def cut_by_hand(settings: Settings, spec: ModelSpec) -> Cuts:
    """A stage's layers follow the sum of its ranks' numbers, as nearly as the model allows.

    Without --tensor-split, those are equal.
    """
    size, count = settings.tensor_parallel_size, len(spec.layers)
    split = settings.tensor_split or (1,) * settings.replica_size
    shares = [round(share * 1000) for share in split]
    stages = [shares[first : first + size] for first in range(0, len(shares), size)]
    edges, allowed = [0], stage_edges(spec)[1:-1]
    for later, wanted in enumerate(deal(count, list(map(sum, stages)))[1:-1], 2 - len(stages)):
        free = [edge for edge in allowed[: len(allowed) + later] if edge > edges[-1]]
        edges.append(min(free, key=lambda edge: abs(edge - wanted)))
    return _cuts([*edges, count], stages)


def choose_cuts(
    settings: Settings, spec: ModelSpec, limits: StepLimits, ranks: Sequence[RankFacts]
) -> Cuts:
    """If no cut fits, the one that comes nearest, which leaves the least to be offloaded."""
    stages, allowed = _stages(ranks, settings.tensor_parallel_size), stage_edges(spec)
    even = cut_by_hand(settings, spec)
    least = most = (settings.num_gpu_blocks_override or 0) * limits.page_size
    if not least:
        least = most = settings.max_model_len or min(limits.max_model_len, _USEFUL_CONTEXT)
        if all(rank.device.kind != "cpu" for rank in ranks):
            most = limits.max_num_seqs * limits.max_model_len
    if _within([speed for stage in stages for speed in stage.speeds], _LIKE_SPEEDS):
        has_all_it_can_use = _outcome(stages, even)[0] >= most
        if has_all_it_can_use or _within([rank.room for rank in ranks], _LIKE_ROOMS):
            return even

    def worth(cuts: Cuts) -> tuple[float, float]:
        tokens, seconds = _outcome(stages, cuts)
        margin = _WORTH_UNEVEN if cuts == even else 1
        return min(tokens, least), margin * min(max(tokens, 1), most) ** (1 / 3) / seconds

    # Ranks split attention by whole heads, so the cut for a larger cache may be the one that fits.
    caches = [0, *(least * 2 ** (step / 2) for step in range(-6, 17))]
    return max([even, *(_quickest(stages, allowed, tokens) for tokens in caches)], key=worth)


def as_tensor_split(cuts: Cuts, settings: Settings, layers: int) -> tuple[int, ...]:
    """The numbers from which `cut_by_hand` makes the same cuts."""
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    shares = [cuts.shares_of(stage, size) for stage in range(stages)]
    common = math.lcm(*map(sum, shares))
    spans = pairwise(_layer_edges(cuts, stages, layers))
    split = [
        (stop - start) * share * common // sum(own)
        for (start, stop), own in zip(spans, shares, strict=True)
        for share in own
    ]
    return _reduced(split) if size > 1 else tuple(split)


def describe_cuts(cuts: Cuts, settings: Settings, layers: int) -> str:
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    parts = []
    if stages > 1:
        counts = (stop - start for start, stop in pairwise(_layer_edges(cuts, stages, layers)))
        parts.append(f"the stages have {' + '.join(map(str, counts))} layers")
    if cuts.shares or stages == 1:
        ratios = (":".join(map(str, cuts.shares_of(stage, size))) for stage in range(stages))
        parts.append(f"the ranks split each layer {' and '.join(ratios)}")
    return ", and ".join(parts)


def _stages(ranks: Sequence[RankFacts], size: int) -> list[_Stage]:
    has_gpus = any(rank.device.kind != "cpu" for rank in ranks)

    def speed(device: Opened) -> float:
        """Devices of one kind are equally fast, whatever each has measured."""
        alike = [
            rank.measured.bytes_per_second for rank in ranks if rank.device.name == device.name
        ]
        return statistics.median(alike) / (
            _CPU_HANDICAP if has_gpus and device.kind == "cpu" else 1
        )

    stages = []
    for first in range(0, len(ranks), size):
        own, measured, ends = ranks[first : first + size], ranks[first].measured, []
        is_first, is_last = first == 0, first + size == len(ranks)
        if is_first or (is_last and measured.head is None):
            ends.append(BlockCost(measured.embedding, 0))
        if is_last:
            read = measured.embedding if measured.head is None else measured.head
            ends.append(BlockCost(measured.head or 0, read))
        rooms = [max(rank.room - measured.tower * is_first, 1) for rank in own]
        stages.append(_Stage([speed(rank.device) for rank in own], rooms, measured.layers, ends))
    return stages


def _quickest(stages: Sequence[_Stage], allowed: Sequence[int], tokens: float) -> Cuts:
    """With room for so many tokens, or else with no device much more overfull than another."""
    # For each edge: the fullest stage so far, the slowest, a measure of balance, and the edges.
    best: dict[int, tuple[float, float, float, tuple[int, ...]]] = {0: (1, 0, 0, (0,))}
    for stage in stages:
        size, room, speed = len(stage.rooms), sum(stage.rooms), sum(stage.speeds)
        held = [0, *accumulate(_bytes(layer, tokens, size) for layer in stage.layers)]
        read = [0, *accumulate(sum(block.read for block in layer) for layer in stage.layers)]
        ends_held, ends_read = _bytes(stage.ends, 0, size), sum(end.read for end in stage.ends)
        before, best = best, {}
        for stop in allowed[-1:] if stage is stages[-1] else allowed:
            ways = []
            for start, (fullest, slowest, balance, edges) in before.items():
                if start < stop:
                    fill = max(fullest, (held[stop] - held[start] + ends_held) / room)
                    seconds = (read[stop] - read[start] + ends_read) / speed
                    balance += seconds**2 * speed
                    ways.append((fill, max(slowest, seconds), balance, (*edges, stop)))
            if ways:
                best[stop] = min(ways)
    edges = best[allowed[-1]][-1]
    spans = zip(stages, pairwise(edges), strict=True)
    return _cuts(edges, [_shares(stage, _blocks(stage, *span), tokens) for stage, span in spans])


def _shares(stage: _Stage, blocks: Sequence[BlockCost], tokens: float) -> list[int]:
    """Each part goes to the rank that would end first, of those that have room for it."""
    size = len(stage.rooms)
    parts, shares = size * _PARTS_A_RANK, [1] * size
    each = _bytes(blocks, tokens, size) / parts

    def burden(rank: int) -> tuple[float, float]:
        more = shares[rank] + 1
        return max(more * each / stage.rooms[rank], 1), more / stage.speeds[rank]

    for _ in range(parts - size):
        shares[min(range(size), key=burden)] += 1
    return shares


def _outcome(stages: Sequence[_Stage], cuts: Cuts) -> tuple[float, float]:
    """The tokens that it can cache, below 0 if the weights do not fit, and its slowest stage."""
    tokens, slowest = math.inf, 0.0
    spans = pairwise(_layer_edges(cuts, len(stages), len(stages[0].layers)))
    for index, (stage, span) in enumerate(zip(stages, spans, strict=True)):
        size, shares = len(stage.rooms), cuts.shares_of(index, len(stage.rooms))
        left, cached, seconds = list(map(float, stage.rooms)), [0.0] * size, 0.0
        for block in _blocks(stage, *span):
            count = block.heads if block.heads >= size else sum(shares) * size
            edges = deal(count, (1,) * size if 0 < block.heads < size else shares)
            parts = [(stop - start) / count for start, stop in pairwise(edges)]
            seconds += block.read * max(p / s for p, s in zip(parts, stage.speeds, strict=True))
            for rank, part in enumerate(parts):
                left[rank] -= block.held * part
                cached[rank] += block.cached * max(part, _least_cached(block))
        tokens = min(tokens, *(n / max(each, 1) for n, each in zip(left, cached, strict=True)))
        slowest = max(slowest, seconds)
    return tokens, slowest


def _blocks(stage: _Stage, start: int, stop: int) -> list[BlockCost]:
    return [*(block for layer in stage.layers[start:stop] for block in layer), *stage.ends]


def _bytes(blocks: Sequence[BlockCost], tokens: float, ranks: int) -> float:
    """Over all the ranks of a stage."""
    return sum(b.held + tokens * b.cached * max(ranks * _least_cached(b), 1) for b in blocks)


def _least_cached(block: BlockCost) -> float:
    """The part of its cache that every rank holds, however small its share."""
    return 1 if not block.splits_cache else 1 / block.heads if block.heads else 0


def _layer_edges(cuts: Cuts, stages: int, layers: int) -> list[int]:
    return deal(layers, cuts.layers or (1,) * stages)


def _cuts(edges: Sequence[int], shares: Sequence[Sequence[int]]) -> Cuts:
    is_even = list(edges) == deal(edges[-1], (1,) * len(shares))
    layers = () if is_even else tuple(stop - start for start, stop in pairwise(edges))
    flat = tuple(share for own in shares for share in _reduced(own))
    return Cuts(layers, flat if set(flat) != {1} else ())


def _reduced(numbers: Sequence[int]) -> tuple[int, ...]:
    common = math.gcd(*numbers)
    return tuple(number // common for number in numbers)


def _within(values: Sequence[float], ratio: float) -> bool:
    return max(values) <= ratio * min(values)

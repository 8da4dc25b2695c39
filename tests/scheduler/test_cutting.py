"""Cuts among unequal ranks, judged by what a `Shard` then really holds."""

import itertools
import random

import pytest
from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.model.spec import (
    AttentionSpec,
    BorrowedAttentionSpec,
    GatedMlpSpec,
    LayerSpec,
    ModelSpec,
)
from inspan.core.protocol.cuts import BlockCost, Cuts, Measured, deal
from inspan.core.protocol.messages import Opened, Start
from inspan.core.protocol.pools import StepLimits
from inspan.core.settings import Settings, checked_settings
from inspan.engine.devices import agree_on_cuts
from inspan.model.sharding import Shard
from inspan.scheduler.cutting import RankFacts, as_tensor_split, choose_cuts, cut_by_hand
from inspan.scheduler.sizing import room_for_model

GIB = 1 << 30
ATTENTION = AttentionSpec(32, 8, 128, None)
LAYER = LayerSpec(ATTENTION, GatedMlpSpec(14336))
SPEC = ModelSpec("llama", 128256, 4096, (LAYER,) * 32, 1e-5, False, 131072, "bfloat16")
LIMITS = StepLimits(131072, 256, 2048, 16)
MIXER, MLP, TABLE, TOKEN = 84 << 20, 336 << 20, 1002 << 20, 4096  # Llama-3.1-8B's, 15 GiB in all
USEFUL = 16384


def measured(speed):
    layer = [BlockCost(MIXER, MIXER, TOKEN, heads=8), BlockCost(MLP, MLP)]
    return Measured(speed * 1e9, [layer] * 32, TABLE, TABLE)


def rank(gib, speed, name=None, kind="discrete"):
    size = int(gib * GIB)
    device = Opened("bfloat16", kind, size, True, name=name or f"at {speed}", free_bytes=size)
    return RankFacts(device, size, measured(speed))


def layout(tp=1, pp=1, **more):
    return Settings(model="", tensor_parallel_size=tp, pipeline_parallel_size=pp, **more)


def shards(cuts, tp, pp):
    for stage, own in itertools.product(range(pp), range(tp)):
        yield Shard(own, tp, stage, pp, False, cuts.shares_of(stage, tp), cuts.layers)


def outcome(cuts, ranks, tp, pp):
    """The tokens that fit, and the time of the slowest rank."""
    tokens, seconds = [], []
    for shard, facts in zip(shards(cuts, tp, pp), ranks, strict=True):
        layers, heads = len(shard.layers(32)), shard.heads(ATTENTION)[1].size / 8
        table = TABLE * shard.vocabulary(128256).size / 128256
        blocks = layers * (MIXER * heads + MLP * shard.width(14336).size / 14336)
        held = blocks + table * (shard.is_first + shard.is_last)
        tokens.append((facts.room - held) / (layers * TOKEN * heads))
        seconds.append((blocks + table * shard.is_last) / facts.measured.bytes_per_second)
    return min(tokens), max(seconds)


def chosen(ranks, tp=1, pp=1, spec=SPEC, **more):
    return choose_cuts(layout(tp, pp, **more), spec, LIMITS, ranks)


@pytest.mark.parametrize("seed", range(4))
def test_shares_cover_everything_once_and_leave_no_rank_idle(seed):
    draw = random.Random(seed)
    for _ in range(200):
        count, size = draw.randint(1, 300), draw.randint(1, 6)
        shares = tuple(draw.choice([1, 2, 7, 1000]) for _ in range(size))
        edges = deal(count, shares)
        assert edges == sorted(edges) and (edges[0], edges[-1]) == (0, count)
        assert edges[1] > 0 and len(set(edges)) == min(count, size) + 1
        cuts = [Shard(at, size, shares=shares).vocabulary(count) for at in range(size)]
        assert [cut.start for cut in cuts] == [0, *(cut.stop for cut in cuts[:-1])]
        assert cuts[-1].stop >= count


@pytest.mark.parametrize("tp, pp", [(2, 1), (3, 1), (1, 2), (1, 5), (2, 2)])
def test_equal_devices_keep_even_cuts_however_they_were_timed(tp, pp):
    draw = random.Random(tp + 10 * pp)
    for _ in range(20):
        room = draw.uniform(2, 80)
        rooms = [room * draw.uniform(1, 1.09) for _ in range(tp * pp)]
        assert chosen([rank(r, draw.uniform(100, 900), "one") for r in rooms], tp, pp) == Cuts()
        assert chosen([rank(r, draw.uniform(500, 590)) for r in rooms], tp, pp) == Cuts()


@pytest.mark.parametrize("tp, pp", [(2, 1), (1, 2)])
def test_no_cut_by_hand_fits_where_the_chosen_does_not_or_is_much_better(tp, pp):
    draw, uneven = random.Random(tp), 0
    for _ in range(25):
        ranks = [rank(draw.uniform(4, 24), draw.choice([200, 400, 900])) for _ in range(2)]
        cuts = chosen(ranks, tp, pp)
        uneven += cuts != Cuts()
        tokens, seconds = outcome(cuts, ranks, tp, pp)
        for first in range(2, 31):
            by_hand = cut_by_hand(layout(tp, pp, tensor_split=(first, 32 - first)), SPEC)
            other_tokens, other_seconds = outcome(by_hand, ranks, tp, pp)
            if other_tokens > 1.25 * USEFUL:
                assert tokens > 0.9 * USEFUL
                assert other_tokens < tokens or other_seconds > 0.85 * seconds
    assert uneven > 10


@pytest.mark.parametrize("tp, pp", [(3, 1), (1, 3), (2, 2), (2, 3)])
def test_the_split_that_is_printed_makes_the_same_cuts(tp, pp):
    draw = random.Random(tp + 10 * pp)
    for _ in range(5):
        ranks = [rank(draw.uniform(3, 24), draw.uniform(100, 900)) for _ in range(tp * pp)]
        cuts = chosen(ranks, tp, pp)
        split = as_tensor_split(cuts, layout(tp, pp), 32)
        assert cut_by_hand(layout(tp, pp, tensor_split=split), SPEC) == cuts


def test_speed_decides_where_memory_is_ample_and_memory_where_it_is_not():
    assert chosen([rank(80, 30, kind="cpu"), rank(80, 10, kind="cpu")], tp=2).shares == (3, 1)
    assert chosen([rank(80, 30, kind="cpu"), rank(80, 10, kind="cpu")], pp=2).layers == (26, 6)
    ranks = [rank(6, 900), rank(20, 300)]
    assert outcome(Cuts(), ranks, 2, 1)[0] < 0 < USEFUL < outcome(chosen(ranks, 2), ranks, 2, 1)[0]


@pytest.mark.parametrize("gib, on_cpu", [(80, 1), (10, 13)])  # 19 layers take 9.96 GiB
def test_a_cpu_stage_gets_only_what_the_card_cannot_hold(gib, on_cpu):
    assert chosen([rank(100, 80, kind="cpu"), rank(gib, 400)], pp=2).layers[0] == on_cpu


@pytest.mark.parametrize("tp, pp, first", [(2, 1, "discrete"), (1, 2, "discrete"), (1, 2, "cpu")])
def test_a_cut_leaves_room_for_what_an_h100_took_beside_weights_and_the_cache(tp, pp, first):
    """That was up to 1.8 GiB with these settings, which is twice what a step accounts for."""
    settings = layout(tp, pp, max_model_len=USEFUL, max_num_seqs=16, cpu_stages=first == "cpu")
    limits = StepLimits(USEFUL, 16, 512 if first == "cpu" else 2048, 16)
    ranks = [rank(100, 30, kind="cpu") if first == "cpu" else rank(8, 900), rank(16, 900)]
    reckoned = [r._replace(room=room_for_model(settings, SPEC, limits, r.device)) for r in ranks]
    real = [r._replace(room=int(0.9 * r.room - 1.8 * GIB)) for r in ranks]
    assert outcome(choose_cuts(settings, SPEC, limits, reckoned), real, tp, pp)[0] >= USEFUL


def test_what_fits_nowhere_overflows_each_card_alike():
    assert chosen([rank(8, 300), rank(4, 900)], tp=2).shares == (2, 1)


def test_no_stage_begins_between_a_cache_and_its_borrower():
    borrower = replace(LAYER, mixer=BorrowedAttentionSpec(20, ATTENTION))
    spec = replace(SPEC, layers=(LAYER,) * 24 + (borrower,) * 8)
    assert chosen([rank(80, 900), rank(80, 100)], pp=2, spec=spec).layers == (20, 12)
    assert cut_by_hand(layout(pp=3, tensor_split=(30, 1, 1)), spec).layers == (19, 1, 12)
    assert chosen([rank(80, 900)] * 3, pp=3, spec=spec).layers == (11, 9, 12)
    devices, order = [rank(80, 900).device] * 3, Start(layout(pp=3), 0)
    assert agree_on_cuts(order, spec, LIMITS, devices, None, None).layers == (11, 9, 12)


def test_a_restart_cuts_as_the_first_start_did_unless_a_device_was_replaced():
    def start(cuts, *ranks):
        order, lines = Start(layout(tp=2), 0, cuts=cuts), []
        devices, reports = [one.device for one in ranks], [one.measured for one in ranks]
        return agree_on_cuts(order, SPEC, LIMITS, devices, lambda: reports, lines.append), lines

    first, (line,) = start(Cuts(), rank(80, 900, "new"), rank(80, 300, "old"))
    assert f"--tensor-split {first.shares[0]},{first.shares[1]} " in line
    assert start(first, rank(80, 300, "new"), rank(80, 900, "old")) == (first, [])
    assert start(first, rank(80, 900, "new"), rank(80, 900, "new"))[0].shares == ()


@pytest.mark.parametrize(
    "values, words",
    [
        ({"tensor_split": [3, 1]}, "has 2 shares"),
        ({"tensor_split": [1, 0], "tensor_parallel_size": 2}, "--tensor-split cannot be"),
        ({"tensor_split": [1, float("nan")], "tensor_parallel_size": 2}, "cannot be"),
        ({"cpu_stages": 2}, "--cpu-stages is 2"),
        ({"cpu_stages": 1, "device_ids": [0]}, "leaves no stage"),
    ],
)
def test_layouts_that_make_no_sense_are_refused(values, words):
    with pytest.raises(InspanError, match=words):
        checked_settings({"model": "m", **values})

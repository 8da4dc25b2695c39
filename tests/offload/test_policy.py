"""Which weights go to host memory, on seeded inventories."""

import random

import pytest

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.messages import Model, Opened
from inspan.core.protocol.offload import OffloadPlan
from inspan.core.protocol.pools import Costs, Full, Memory, State, StepLimits, Window
from inspan.core.settings import Settings
from inspan.scheduler.offload import (
    Inventory,
    Room,
    choose_offload,
    describe,
    pinnable_bytes,
    place,
)
from inspan.scheduler.offload_room import estimate_room, expert_cache_bytes
from inspan.scheduler.sizing import GPU_RESERVE, default_step_tokens, fit_pools, without
from tests.scheduler.test_cutting import SPEC as LLAMA_8B

MIB, GIB = 1 << 20, 1 << 30
GPT_OSS = Inventory(
    total=61 * GIB,
    tables={"embedding": 1105 * MIB},
    experts=dict.fromkeys(range(36), (8_812_800, 4_406_400)),
    dense={f"{layer}/{part}": 25 * MIB for layer in range(36) for part in "qo"},
    held=128,
    active_share=4 / 128,
)


def random_inventory(draw):
    layers, held = draw.randint(1, 30), draw.choice([0, 0, 8, 128])
    tables = {f"table{index}": draw.randint(1, 2000) * MIB for index in range(draw.randint(0, 2))}
    sizes = [(draw.randint(1, 20) * MIB, draw.randint(1, 10) * MIB) for _ in range(2)]
    experts = {layer: draw.choice(sizes) for layer in range(layers) if held and draw.random() < 0.9}
    parts = [draw.randint(1, 400) * MIB for _ in range(draw.randint(1, 4))]
    dense = {f"{layer}/{at}": size for layer in range(layers) for at, size in enumerate(parts)}
    total = sum(tables.values()) + held * sum(map(sum, experts.values())) + sum(dense.values())
    return Inventory(total + draw.randint(1, 2000) * MIB, tables, experts, dense, held, 0.1)


def test_a_plan_fits_both_memories_and_a_refusal_names_what_would():
    outcomes = set()
    for seed in range(400):
        draw = random.Random(seed)
        inventory = random_inventory(draw)
        card, host = (int(inventory.total * draw.uniform(0.05, 1.3)) for _ in range(2))
        room = Room(card + GIB, host, least=GIB, wanted=3 * GIB)
        try:
            plan = choose_offload(inventory, room, None)
        except InspanError as error:
            outcomes.add(error.cause)
            assert inventory.total > room.card
            if error.cause == Cause.HOST_OUT_OF_MEMORY:
                assert choose_offload(inventory, room._replace(host=inventory.total), None)
            continue
        outcomes.add((bool(plan.layers), bool(plan.streamed)))
        assert inventory.host_bytes(plan) <= host
        assert inventory.card_bytes(plan) <= (card if plan else room.card)
        assert not plan or inventory.total > card
        assert not (plan.slots and plan.streamed), "a cached expert saves less than a matrix"
        if plan.layers and not plan.streamed:  # no room is wasted
            assert inventory.card_bytes(plan) + inventory.slot_bytes(plan) > card - 2 * GIB
    assert len(outcomes) == 6


def test_a_size_that_was_asked_for_is_met_if_it_can_be():
    for seed in range(200):
        draw = random.Random(seed)
        inventory = random_inventory(draw)
        asked = inventory.total * draw.uniform(0, 1.2) / GIB
        plan = choose_offload(inventory, Room(2**50, 2**50, GIB, GIB), asked)
        least = inventory.card_bytes(place(inventory, 0, 2**50))
        assert inventory.card_bytes(plan) <= max(inventory.total - int(asked * GIB), least)


def test_gpt_oss_on_24_gb():
    room = Room(21 * GIB, 100 * GIB, least=GIB, wanted=4 * GIB)
    plan = choose_offload(GPT_OSS, room, None)
    assert plan == OffloadPlan(("embedding",), tuple(range(36)), 27)
    assert describe(GPT_OSS, plan, 25e9) == (
        "Of 61.00 GiB of weights, 57.81 GiB lie in pinned host memory: the embedding and the "
        "experts of 36 layers (the card caches 27 of 128 in each). If experts are chosen evenly, "
        "a token waits for 1.40 GiB at 25 GB/s, so one stream gets up to 16.6 tokens a second."
    )
    # A host of 64 GB cannot hold all the experts, so some layers stay on the card.
    tight = choose_offload(GPT_OSS, room._replace(host=pinnable_bytes(57 * GIB, 62 * GIB)), None)
    assert len(tight.layers) == 32 and tight.slots and not tight.streamed

    with pytest.raises(InspanError, match=r"can spare 26.00 GiB, so about 44.\d+ GiB would fit"):
        choose_offload(GPT_OSS, room._replace(host=26 * GIB), None)
    with pytest.raises(InspanError, match="raise it to 44"):
        choose_offload(GPT_OSS, room, 0)
    with pytest.raises(InspanError, match=r"Lower it to 24\.\d"):
        choose_offload(GPT_OSS, room._replace(host=26 * GIB), 44)


def test_streamed_weights_leave_the_context_that_was_asked_for():
    """On an H100, a rank of this shape took 1.8 GiB beside its weights and its cache."""
    dense = {f"{layer}/{part}": 104 * MIB for layer in range(32) for part in range(4)}
    inventory, pages = Inventory(15 * GIB, {}, {}, dense), [(Full(), 2 * MIB)]
    settings, limits = Settings(model="m", max_model_len=16384), StepLimits(16384, 256, 2048, 16)
    memory = Memory(True, False, total=12 * GIB, free=12 * GIB, taken=0)
    room = estimate_room(settings, Model("", LLAMA_8B), inventory, pages, memory, 64 * GIB)
    plan = choose_offload(inventory, room, None)
    left = without(memory, inventory.card_bytes(plan) + int(1.8 * GIB) - GPU_RESERVE)
    assert fit_pools(settings, limits, [Costs(left, pages)], False, print).max_model_len == 16384


def test_experts_in_host_memory_take_longer_steps():
    card = "bfloat16", "discrete", 24 * GIB, True
    assert [default_step_tokens(Opened(*card, pages)) for pages in (False, True)] == [2048, 8192]


@pytest.mark.parametrize("other", [Full(), Window(128), Window(4096), State()], ids=str)
@pytest.mark.parametrize("length", [100, 16384, 100_000])
def test_the_cache_of_experts_leaves_the_context_that_was_asked_for(other, length):
    settings, limits = Settings(model="m", max_model_len=length), StepLimits(length, 256, 8192, 16)
    memory = Memory(True, False, total=24 * GIB, free=18 * GIB, taken=5 * GIB)
    pages = [(Full(), 600_000), (other, 60 * MIB if other == State() else 600_000)]
    size = expert_cache_bytes(settings, limits, Costs(memory, pages))
    assert size > 7 * GIB
    capacity = fit_pools(settings, limits, [Costs(without(memory, size), pages)], False, print)
    assert capacity.max_model_len == length

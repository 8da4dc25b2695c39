"""Choosing the weights that go to host memory, where a card cannot hold them all. Pure.

What costs a step least goes first: tables, of which a token reads one row; then experts, of which
it reads a few; then matrices that it reads whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.offload import Offloaded, OffloadPlan

_GIB = 1 << 30
_GOLDEN_RATIO = 0.6180339887  # any first few of its multiples lie evenly between 0 and 1
_LEAST_HOST_RESERVE = 4 * _GIB
_HOST_RESERVE_SHARE = 1 / 16


class Inventory(NamedTuple):
    """A rank's weights in bytes, each kind in the order of its use."""

    total: int  # with those that cannot move
    tables: dict[str, int]
    experts: dict[int, tuple[int, int]]  # by layer: one expert's two matrices
    dense: dict[str, int]
    held: int = 0  # experts in a layer
    active_share: float = 0.0  # of them, that a token takes

    def slot_bytes(self, plan: OffloadPlan) -> int:
        """Of one expert from each of the plan's layers."""
        return sum(sum(self.experts[layer]) for layer in plan.layers)

    def stage_bytes(self, plan: OffloadPlan) -> list[int]:
        parts = zip(*(self.experts[layer] for layer in plan.layers), strict=True)
        return [self.held * max(sizes) for sizes in parts]

    def streamed_bytes(self, plan: OffloadPlan) -> int:
        return sum(self.dense[name] for name in plan.streamed)

    def buffer_bytes(self, plan: OffloadPlan) -> int:
        """Of each of the two that streamed matrices pass through."""
        return max((self.dense[name] for name in plan.streamed), default=0)

    def host_bytes(self, plan: OffloadPlan) -> int:
        tables = sum(self.tables[name] for name in plan.tables)
        return tables + self.held * self.slot_bytes(plan) + self.streamed_bytes(plan)

    def card_bytes(self, plan: OffloadPlan) -> int:
        buffers = sum(self.stage_bytes(plan)) + 2 * self.buffer_bytes(plan)
        return self.total - self.host_bytes(plan) + plan.slots * self.slot_bytes(plan) + buffers


class Room(NamedTuple):
    """A rank's bytes."""

    card: int  # that it may take in all
    host: int  # that it may pin
    least: int  # of the card, that it cannot serve without, beside the weights
    wanted: int  # the same, with a useful KV cache
    doubt: int = 0  # by which `least` may be too low


def pinnable_bytes(free: int, total: int) -> int:
    """Pinned memory cannot be swapped out or reclaimed, so the machine keeps a reserve."""
    return max(free - max(_LEAST_HOST_RESERVE, int(total * _HOST_RESERVE_SHARE)), 0)


def choose_offload(inventory: Inventory, room: Room, asked_gib: float | None) -> OffloadPlan:
    """With `asked_gib`, the card holds so much less than all the weights, or the least it can."""
    total = inventory.total
    if asked_gib is not None:
        card = total - int(asked_gib * _GIB)
        plan = place(inventory, card, total)
        if inventory.host_bytes(plan) > room.host:
            wanted, plan = plan, place(inventory, card, room.host)
            if inventory.card_bytes(plan) > max(card, inventory.card_bytes(wanted)):
                raise InspanError(
                    Cause.HOST_OUT_OF_MEMORY,
                    f"--cpu-offload-gb {asked_gib:g} needs more pinned memory than the "
                    f"{_gib(room.host)} that the host can spare.",
                    f"Lower it to {(total - inventory.card_bytes(plan)) * 10 // _GIB / 10:g}, "
                    "or close other programs that hold memory.",
                )
        if inventory.card_bytes(plan) <= room.card:
            return plan
        choose_offload(inventory, room, None)  # which raises if no value would do
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY,
            f"With --cpu-offload-gb {asked_gib:g} the weights take "
            f"{_gib(inventory.card_bytes(plan))} of the card, which offers {_gib(room.card)}.",
            f"Leave it out, or raise it to {-(-(total + room.wanted - room.card) // _GIB)}.",
        )
    if total + room.least > room.card:
        for beside in (room.wanted, room.least):
            plan = place(inventory, room.card - beside, room.host)
            if inventory.card_bytes(plan) + beside <= room.card:
                return plan
        if total > room.card:  # or else only the estimate says no, and the start will tell
            raise _fits_nowhere(inventory, room)
    return OffloadPlan()


def place(inventory: Inventory, card: int, host: int) -> OffloadPlan:
    """Within `host`, and within `card` or else as near to that as can be."""
    plan = OffloadPlan()
    for name, size in inventory.tables.items():
        if inventory.card_bytes(plan) > card and inventory.host_bytes(plan) + size <= host:
            plan = replace(plan, tables=(*plan.tables, name))
    if inventory.card_bytes(plan) <= card:
        return plan

    # A cache in every layer misses less than a smaller one in a few.
    paged = plan
    for layer in inventory.experts:
        if inventory.host_bytes(more := replace(paged, layers=(*paged.layers, layer))) <= host:
            paged = more
    if inventory.card_bytes(paged) < inventory.card_bytes(plan):
        plan = paged
        if inventory.card_bytes(plan) <= card:
            return with_cache(inventory, plan, card - inventory.card_bytes(plan))

    # The buffers are as large as the largest, so leaving that out may stream less in all.
    plans = [_streaming(inventory, plan, card, host, cap) for cap in {0, *inventory.dense.values()}]
    return min(plans, key=lambda p: (max(inventory.card_bytes(p), card), inventory.host_bytes(p)))


def with_cache(inventory: Inventory, plan: OffloadPlan, size: int) -> OffloadPlan:
    slots = max(size, 0) // inventory.slot_bytes(plan)
    return replace(plan, slots=min(slots, inventory.held))


def summary(inventory: Inventory, plan: OffloadPlan, bus_bytes_per_second: float) -> Offloaded:
    layers = len(plan.layers)
    return Offloaded(
        inventory.host_bytes(plan),
        inventory.streamed_bytes(plan),
        inventory.slot_bytes(plan) // (layers or 1),
        layers * inventory.held,
        layers * plan.slots,
        round(bus_bytes_per_second),
    )


def describe(inventory: Inventory, plan: OffloadPlan, bus_bytes_per_second: float) -> str:
    """What lies where, and what that will cost."""
    parts = ["the embedding"] * bool(plan.tables)
    if plan.layers:
        parts.append(
            f"the experts of {len(plan.layers)} layers (the card caches {plan.slots} of "
            f"{inventory.held} in each)"
        )
    if plan.streamed:
        parts.append(f"{_gib(inventory.streamed_bytes(plan))} of matrices that every step reads")
    missed = inventory.active_share * (inventory.held - plan.slots) * inventory.slot_bytes(plan)
    moved = int(missed) + inventory.streamed_bytes(plan)
    cost = "That costs next to nothing."
    if moved:
        cost = (
            f"{'If experts are chosen evenly, a' if missed else 'A'} token waits for "
            f"{_gib(moved)} at {bus_bytes_per_second / 1e9:.0f} GB/s, so one stream gets up to "
            f"{bus_bytes_per_second / moved:,.1f} tokens a second."
        )
    return (
        f"Of {_gib(inventory.total)} of weights, {_gib(inventory.host_bytes(plan))} lie in pinned "
        f"host memory: {_listed(parts)}. {cost}"
    )


def _streaming(
    inventory: Inventory, plan: OffloadPlan, card: int, host: int, cap: int
) -> OffloadPlan:
    """Spread over the step, so that the layers between them run while they are copied."""
    sizes = [(name, size) for name, size in inventory.dense.items() if size <= cap]
    excess, host = inventory.card_bytes(plan) + 2 * cap - card, host - inventory.host_bytes(plan)
    taken = set()
    for index in sorted(range(len(sizes)), key=lambda index: index * _GOLDEN_RATIO % 1):
        name, size = sizes[index]
        if excess > 0 and size <= host:
            taken.add(name)
            excess, host = excess - size, host - size
    return replace(plan, streamed=tuple(name for name, _ in sizes if name in taken))


def _fits_nowhere(inventory: Inventory, room: Room) -> InspanError:
    card, taken = room.card - room.least, f"The weights take {_gib(inventory.total)}"
    least = inventory.card_bytes(place(inventory, 0, inventory.total))
    if least > card:
        return InspanError(
            Cause.GPU_OUT_OF_MEMORY,
            f"{taken}. With all that can move in host memory, they and a step still need "
            f"{_gib(least + room.least)} of the card, which offers {_gib(room.card)}.",
            "Close other programs that hold its memory, raise --gpu-memory-utilization, spread "
            "the model with --tensor-parallel-size, or use a smaller or quantised model.",
        )
    nearest = place(inventory, card, room.host)
    short = inventory.card_bytes(nearest) - card
    return InspanError(
        Cause.HOST_OUT_OF_MEMORY,
        f"{taken}. The card has room for {_gib(card)}, and the host can spare {_gib(room.host)}, "
        f"so about {_gib(inventory.total - short)} would fit.",
        f"Use a quantisation of that size, free {_gib(short)} of memory, or add a card with "
        "--tensor-parallel-size.",
    )


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB" if size > _GIB // 10 else f"{size / 2**20:.1f} MiB"

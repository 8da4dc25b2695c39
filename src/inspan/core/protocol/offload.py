"""Which of a rank's weights lie in host memory."""

import msgspec


class OffloadPlan(msgspec.Struct, frozen=True):
    tables: tuple[str, ...] = ()  # whose rows are read where they lie
    layers: tuple[int, ...] = ()  # whose experts lie there
    slots: int = 0  # for so many of each of those layers' experts, on the card
    streamed: tuple[str, ...] = ()  # matrices that are copied in every step

    def __bool__(self) -> bool:
        return bool(self.tables or self.layers or self.streamed)


class Offloaded(msgspec.Struct, frozen=True):
    """What a plan came to, for `/status`."""

    pinned_bytes: int
    streamed_bytes: int  # in every step
    expert_bytes: int  # of one, on average
    experts: int  # of all the layers in the plan
    cached_experts: int
    bus_bytes_per_second: int

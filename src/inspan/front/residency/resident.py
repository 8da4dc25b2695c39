"""One of a server's models: its front, and what is known of its use."""

import time
from collections.abc import Coroutine
from typing import Literal, NamedTuple

from msgspec.structs import replace

from inspan.core.errors import Fault
from inspan.core.settings import Settings
from inspan.front.front import Front, FrontState
from inspan.front.residency.policy import WHOLE, Claim, Standing, turn_seconds
from inspan.scheduler.sizing import describe_pools
from inspan.scheduler.tiers.sizing import describe_tiers

_FIRST_RETRY_SECONDS = 30.0
_MOST_RETRY_SECONDS = 600.0  # each try may cost other models their place


class SleepOrder(NamedTuple):
    level: int
    drains_until: float  # after which open requests are held too


class Resident:
    def __init__(self, name: str, settings: Settings, company: int) -> None:
        self.name = name
        self.own_settings = settings  # as the user gave them
        self.front = Front(settings, asleep=company > 1, company=company)
        self.claim: Claim = {}
        self.loads = 0
        self.load_seconds = 0.0  # of them all
        self.sleep_order: SleepOrder | None = None  # which stands until the user wakes it
        self.sleep_level = 2  # while it is asleep
        self.keeps_tiers = False  # then, though the level is 2
        self.is_summoned = False  # to be loaded though no request waits
        self.is_invited = False  # the same, but only if no other has to leave
        self.fault: Fault | None = None  # since it was last loaded
        self.retry_at = self._retry_seconds = 0.0
        self.last_used = self._turn_ends = 0.0
        self._waiting_since: float | None = None
        self._was_in_use = False

    @property
    def state(self) -> FrontState | Literal["draining"]:
        state = self.front.state
        if state == "sleeping" and self.fault:
            return "failed"
        return "draining" if state == "ready" and self.front.dispatcher.defers else state

    @property
    def is_loaded(self) -> bool:
        return not self.front.is_asleep

    @property
    def sleeps_in_place(self) -> bool:
        """Whether level 1 would leave its weights where they are, as on a CPU."""
        readies = (replica.ready for replica in self.front.replicas if replica.ready)
        return any(not rank.parked_bytes for ready in readies for rank in ready.kept)

    @property
    def owes_sleep(self) -> bool:
        order = self.sleep_order
        return order is not None and (self.is_loaded or (order.level == 2 and self.holds_memory))

    @property
    def holds_memory(self) -> bool:
        """While it is asleep."""
        return self.sleep_level < 2 or self.keeps_tiers

    @property
    def has_a_guessed_share(self) -> bool:
        is_shared = any(part < WHOLE for part in self.claim.values())
        return is_shared and not self.own_settings.gpu_memory_utilization

    def give(self, claim: Claim, share: float | None) -> None:
        """For its next load. A share that the user gave it stands."""
        self.claim, share = claim, self.own_settings.gpu_memory_utilization or share
        offloads = self.own_settings.cpu_offload_gb
        if offloads is None and self.has_a_guessed_share:  # failing in it gets the whole card
            offloads = 0
        self.front.settings = replace(
            self.own_settings, gpu_memory_utilization=share, cpu_offload_gb=offloads
        )

    def unload(self, level: int, keeps_tiers: bool = False) -> Coroutine[None, None, None]:
        """It counts as asleep from this call on, and not from the first step of a task."""
        self.sleep_level, self.keeps_tiers = level, keeps_tiers
        self.front.is_asleep = self.front.dispatcher.defers = True
        return self.front.sleep(level, keeps_tiers)

    def describe(self) -> str:
        readies = [replica.ready for replica in self.front.replicas if replica.ready]
        workers = [worker for ready in readies for worker in ready.workers]
        devices = " and ".join(dict.fromkeys(worker.device_name for worker in workers))
        dtypes = " and ".join(dict.fromkeys(worker.dtype for worker in workers))
        capacity = self.front.capacity
        if len(workers) > 1:
            used = dict.fromkeys(route.transport for route in readies[0].routes.values())
            joined = f", joined by {' and '.join(used)}" if used else ""
            devices = f"{len(workers)} ranks ({devices}{joined})"
        is_encoder = self.front.model.spec.is_encoder
        cache = "" if is_encoder else f" and a cache of {describe_pools(capacity)}"
        return (
            f"{self.name} is on {devices} in {dtypes}, with a context "
            f"of {capacity.max_model_len:,} tokens{cache}.{describe_tiers(capacity)}"
        )

    def require_ready(self) -> None:
        self.front.require_ready()
        if self.fault and time.monotonic() < self.retry_at:
            raise self.fault.error()

    def note_change(self) -> None:
        """A health check does not count as use."""
        is_in_use = self.front.open_requests > 0
        if is_in_use or self._was_in_use:
            self.last_used = time.monotonic()
        self._was_in_use = is_in_use

    def note_load(self, seconds: float) -> None:
        self.loads += 1
        self.load_seconds += seconds
        self.last_used = time.monotonic()
        self._turn_ends = self.last_used + turn_seconds(seconds)
        self.fault, self._retry_seconds = None, 0.0
        self.is_summoned = self.is_invited = False

    def note_fault(self, fault: Fault) -> float:
        """Returns for how long requests are refused."""
        seconds = min(2 * self._retry_seconds or _FIRST_RETRY_SECONDS, _MOST_RETRY_SECONDS)
        self._retry_seconds, self.retry_at = seconds, time.monotonic() + seconds
        self.fault, self.is_summoned, self.is_invited = fault, False, False
        self.front.dispatcher.fail_all(fault.error())
        return seconds

    def standing(self, now: float) -> Standing:
        """Its place in the queue dates from the first call that finds it wanted and asleep."""
        dispatcher = self.front.dispatcher
        is_wanted = (dispatcher.deferred or self.is_summoned) and not self.sleep_order
        is_waiting = is_wanted and not self.is_loaded
        self._waiting_since = (self._waiting_since or now) if is_waiting else None
        return Standing(
            self.claim,
            self.is_loaded,
            self.is_loaded and dispatcher.defers,
            self.front.is_busy or self.front.is_scaling,
            self._waiting_since,
            self.last_used,
            self._turn_ends,
        )

"""Loading and unloading a server's models, as `policy.decide` says and as the user orders."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from inspan.core.abandon import in_daemon_thread
from inspan.core.errors import Cause, Fault, InspanError, as_fault
from inspan.core.settings import Settings
from inspan.front.display import tell
from inspan.front.residency.needs import find_devices
from inspan.front.residency.policy import WHOLE, Standing, decide, fit_together
from inspan.front.residency.resident import Resident, SleepOrder
from inspan.front.residency.shares import claims_of

_LACK_OF_MEMORY = (Cause.GPU_OUT_OF_MEMORY, Cause.HOST_OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL)
_LEAST_TIMER_SECONDS = 0.005  # the loop's clock is coarse, and may call early
_log = logging.getLogger(__name__)


class Rules(NamedTuple):
    most_loaded: int | None
    idle_seconds: float | None
    wait_seconds: float
    gpu_share: float | None  # for all the models together


class Loader:
    """One model is loaded or unloaded at a time, so that each measures only its own memory.

    `failure` ends the server. Only a lone model's does: one of several is tried again later.
    """

    def __init__(self, models: Sequence[tuple[str, Settings]], rules: Rules) -> None:
        self.residents = [Resident(name, own, len(models)) for name, own in models]
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[InspanError] = self._loop.create_future()
        self._has_started = False
        self._rules = rules
        self._most_light_sleepers = 1
        self._moving: Resident | None = None
        self._move: asyncio.Task[None] | None = None
        self._next_review: asyncio.Handle | None = None
        self._reviewed = asyncio.Event()

    @property
    def state(self) -> str:
        """The server's. One of several models may be in any state while the others serve."""
        states = {resident.state for resident in self.residents}
        if "stopping" in states or states == {"failed"} or len(self.residents) == 1:
            return "stopping" if "stopping" in states else states.pop()
        return "ready" if self._has_started else "starting"

    def require_started(self) -> None:
        if len(self.residents) == 1 or self.state == "stopping":
            self.residents[0].front.require_ready()
        elif not self._has_started:
            seen = "The models are still loading."
            raise InspanError(Cause.NOT_READY, seen, "Wait until /health answers 200.")

    async def start(self) -> None:
        """Finds every model, and loads those that fit together, in their order."""
        began = time.monotonic()
        if len(self.residents) == 1:
            (lone,) = self.residents
            await lone.front.start()
            lone.note_load(time.monotonic() - began)
            tell(lone.describe())
        else:
            await self._find_models()
        for resident in self.residents:
            resident.is_invited = not resident.is_loaded
            resident.front.on_change = functools.partial(self._on_change, resident)
        await self._settle(self.residents)
        _require_one_sound(self.residents)
        self._has_started = True

    async def sleep(self, residents: Sequence[Resident], level: int, drains: bool) -> None:
        """They stay asleep until `wake`."""
        order = SleepOrder(level, time.monotonic() + self._rules.wait_seconds * drains)
        for resident in residents:
            resident.sleep_order, resident.is_summoned, resident.is_invited = order, False, False
        await self._until(residents, lambda one: not one.owes_sleep)

    async def wake(self, residents: Sequence[Resident]) -> None:
        """A lone one is loaded whatever must leave for it. Of several, those that fit are."""
        for resident in residents:
            resident.sleep_order, resident.retry_at = None, 0.0
            if not resident.is_loaded:
                resident.is_summoned, resident.is_invited = len(residents) == 1, len(residents) > 1
        try:
            await asyncio.wait_for(self._settle(residents), self._rules.wait_seconds)
        except asyncio.TimeoutError:
            raise self._waited_too_long(residents[0]) from None
        _require_one_sound(residents)

    def stop(self) -> None:
        self._fail(InspanError(Cause.SHUT_DOWN, "Inspan has been shut down.", "Start it again."))
        for resident in self.residents:
            resident.front.stop()

    def close(self) -> None:
        self.stop()
        for resident in self.residents:
            resident.front.close()

    async def _find_models(self) -> None:
        rules, residents = self._rules, self.residents
        finding = in_daemon_thread(lambda: find_devices(rules.gpu_share))
        for resident in residents:
            tell(f"Finding {resident.name}.")
            await resident.front.start()
        devices = await finding
        needs = await in_daemon_thread(
            lambda: [devices.need(one.own_settings, one.front.model) for one in residents]
        )
        claims = claims_of(needs, devices.rooms, rules.most_loaded)
        for resident, claim in zip(residents, claims, strict=True):
            share = devices.utilization(resident.own_settings, claim)
            resident.give(claim, share or rules.gpu_share)
        self._most_light_sleepers = devices.most_light_sleepers(needs, rules.most_loaded)

    async def _settle(self, residents: Sequence[Resident]) -> None:
        await self._until(residents, lambda one: not (one.is_summoned or one.is_invited))

    async def _until(
        self, residents: Sequence[Resident], holds: Callable[[Resident], bool]
    ) -> None:
        self._review_in(0)
        while self._moving in residents or not all(map(holds, residents)):
            await self._reviewed.wait()
            if self.failure.done():
                raise Fault.of(self.failure.result()).error()

    def _on_change(self, resident: Resident) -> None:
        resident.note_change()
        self._review_in(0)

    def _review_in(self, seconds: float) -> None:
        if self._next_review:
            self._next_review.cancel()
        self._next_review = self._loop.call_later(seconds, self._review)

    def _review(self) -> None:
        """After every change, and when time alone may have made one. An idle server has none."""
        if not self.failure.done():
            now = time.monotonic()
            times = [self._end_long_waits(resident, now) for resident in self.residents]
            standings = [resident.standing(now) for resident in self.residents]
            if not self._moving:
                times += [self._clear_away(now)]
            if not (self._moving or self.failure.done()):
                times += [self._follow_policy(standings, now)]
            if soonest := min(filter(None, times), default=None):
                self._review_in(max(soonest - now, _LEAST_TIMER_SECONDS))
        self._reviewed.set()
        self._reviewed = asyncio.Event()

    def _end_long_waits(self, resident: Resident, now: float) -> float | None:
        dispatcher, patience = resident.front.dispatcher, self._rules.wait_seconds
        if dispatcher.deferred:
            dispatcher.fail_deferred(now - patience, self._waited_too_long(resident))
        return next((since + patience for since in dispatcher.deferred.values()), None)

    def _clear_away(self, now: float) -> float | None:
        """Unloads a model that has failed, or that the user has put to sleep."""
        times = []
        for resident in self.residents:
            front, order = resident.front, resident.sleep_order
            if front.failure.done():
                if len(self.residents) == 1:
                    self.failure.set_result(front.failure.result())
                else:
                    _give_up(resident, front.failure.result())
                    self._begin(resident, resident.unload(level=2))
                return None
            if order and resident.owes_sleep and not front.is_scaling:
                front.dispatcher.defers = True
                if not front.is_busy or order.drains_until <= now:
                    self._begin(resident, resident.unload(order.level))
                    return None
                times.append(order.drains_until)
        return min(times, default=None)

    def _follow_policy(self, standings: list[Standing], now: float) -> float | None:
        residents, rules = self.residents, self._rules
        plan = decide(standings, rules.most_loaded, rules.idle_seconds, now)
        for at, resident in enumerate(residents):
            if at in plan.drain:
                resident.front.dispatcher.defers = True
            elif standings[at].is_draining and not resident.sleep_order:
                resident.front.dispatcher.stop_deferring()
        if plan.load is not None:
            self._begin(residents[plan.load], self._load(residents[plan.load]))
        elif plan.unload is not None:
            leaving, is_idle = residents[plan.unload], plan.unload not in plan.drain
            is_light = self._most_light_sleepers and not (is_idle and leaving.sleeps_in_place)
            level = 1 if is_light else 2
            tell(f"Unloading {leaving.name}{', which is idle' if is_idle else ' to make room'}.")
            self._begin(leaving, leaving.unload(level, keeps_tiers=not is_idle))
        elif all(standing.waiting_since is None for standing in standings):
            self._load_one_invited()
        return plan.again_at

    def _load_one_invited(self) -> None:
        loaded = [resident.claim for resident in self.residents if resident.is_loaded]
        for resident in self.residents:
            is_invited, resident.is_invited = resident.is_invited, False
            if is_invited and fit_together([*loaded, resident.claim], self._rules.most_loaded):
                self._begin(resident, self._load(resident))
                return

    def _begin(self, resident: Resident, move: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._moving = None
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                _log.error("Moving %s failed.", resident.name, exc_info=error)
                self._fail(as_fault(error, "The server"))
            self._review()

        self._moving, self._move = resident, asyncio.create_task(move)
        self._move.add_done_callback(end)

    async def _load(self, resident: Resident) -> None:
        began = time.monotonic()
        tell(f"Loading {resident.name}.")
        resident.sleep_level, resident.keeps_tiers = 2, False  # where a failure leaves it
        await self._deepen_sleep(resident, self._most_light_sleepers, keeps_tiers=True)
        try:
            await resident.front.wake()
        except InspanError as error:
            if self.failure.done():
                return
            if error.cause in _LACK_OF_MEMORY and await self._find_memory_for(resident):
                resident.is_invited = True
            else:
                _give_up(resident, error)
        else:
            resident.note_load(seconds := time.monotonic() - began)
            tell(f"{resident.describe()} Loaded in {seconds:.1f} s.")

    async def _find_memory_for(self, resident: Resident) -> bool:
        """Whether another try would have more: what sleepers still hold, or whole devices."""
        if await self._deepen_sleep(resident, spared=0, keeps_tiers=False):
            return True
        if not resident.has_a_guessed_share:
            return False
        tell(f"{resident.name} needs more than its share of memory, and will run alone.")
        resident.give(dict.fromkeys(resident.claim, WHOLE), self._rules.gpu_share)
        return True

    async def _deepen_sleep(self, newcomer: Resident, spared: int, keeps_tiers: bool) -> bool:
        """Whether any sleeper on its devices gave up what it held. The latest used are spared."""
        light = [
            one
            for one in self.residents
            if not one.is_loaded and one.claim.keys() & newcomer.claim
            if (one.sleep_level < 2 if keeps_tiers else one.holds_memory)
        ]
        extra = sorted(light, key=lambda one: one.last_used, reverse=True)[spared:]
        for sleeper in extra:
            await sleeper.unload(2, keeps_tiers)
        return bool(extra)

    def _fail(self, error: InspanError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            self._reviewed.set()

    def _waited_too_long(self, resident: Resident) -> InspanError:
        seen = f"{resident.name} was not loaded within {self._rules.wait_seconds:g} s"
        if resident.sleep_order:
            return InspanError(Cause.NOT_READY, f"{seen}: it is asleep.", "POST /wake_up.")
        fix = "Try again, or raise --model-wait-timeout. /status shows what is in its way."
        return InspanError(Cause.NOT_READY, f"{seen}.", fix)


def _give_up(resident: Resident, error: InspanError) -> None:
    seconds = resident.note_fault(Fault.of(error))
    tell(f"{resident.name} has failed. A request after {seconds:g} s tries it again. {error}")


def _require_one_sound(residents: Sequence[Resident]) -> None:
    faults = [resident.fault for resident in residents if resident.fault]
    if len(faults) == len(residents):
        raise faults[0].error()

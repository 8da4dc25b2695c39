"""The replicas' life: starting, scaling, sleeping, health, and the end."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from inspan.core.abandon import in_daemon_thread
from inspan.core.errors import Cause, Fault, InspanError, as_fault
from inspan.core.protocol.messages import Model, Notice, Progress, Ready, Report
from inspan.core.protocol.pools import Capacity, Full, Pool
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings, check_layout, require_disk_folder
from inspan.front.display import StartupDisplay, tell
from inspan.front.model.adapters import open_adapters, with_base_model
from inspan.front.model.served_model import ServedModel, open_model
from inspan.front.model.speculation import describe_speculation
from inspan.front.replicas.dispatch import Dispatcher
from inspan.front.replicas.incidents import Incidents
from inspan.front.replicas.replica import Event, Recovery, Replica, State
from inspan.front.requests.admission import Admission, CheckedJob
from inspan.front.requests.completion import Generation

FrontState = State | Literal["sleeping", "waking", "stopping"]
_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05
_SOUNDEST_FIRST: tuple[State, ...] = ("ready", "recovering", "starting", "failed")


class Front:
    """Lives on one event loop. `admission` checks requests, and `dispatcher` runs them.

    `model`, `admission` and `capacity` exist once `start` has returned. One that is made `asleep`
    only finds its model then, and loads it at `wake`.
    """

    model: ServedModel
    admission: Admission
    capacity: Capacity  # that of the replica with the shortest context

    def __init__(self, settings: Settings, asleep: bool = False, company: int = 1) -> None:
        """`company` is how many models the server has."""
        self._company = company
        settings, self._own_adapter = with_base_model(settings, tell)
        self.settings = settings
        self.incidents = Incidents(settings)
        self.dispatcher = Dispatcher(settings.seed)
        self.failure: asyncio.Future[InspanError] = asyncio.get_running_loop().create_future()
        self.replicas: list[Replica] = []
        self.is_scaling = False
        self.is_asleep = self.dispatcher.defers = asleep  # until `wake` has returned
        self.on_change: Callable[[], None] = lambda: None  # in what is open, or at a failure
        self._sleepers: list[Replica] = []
        self._slept_with = settings
        self._is_waking = False
        self._has_started = False
        self._is_draining = False
        self._starts: dict[Replica, asyncio.Future[Fault | None]] = {}
        self._display = StartupDisplay()
        if not asleep:
            self._add_replicas(settings)  # their imports overlap with finding the model

    @property
    def state(self) -> FrontState:
        if self._is_draining:
            return "stopping"
        if self.failure.done():
            return "failed"
        if not self._has_started:
            return "starting"
        if self.is_asleep:
            return "waking" if self._is_waking else "sleeping"
        return "ready" if self._ready_replicas() else "recovering"

    @property
    def open_requests(self) -> int:
        return len(self.dispatcher)

    @property
    def is_busy(self) -> bool:
        """Whether any open request is not deferred."""
        return len(self.dispatcher) > len(self.dispatcher.deferred)

    async def start(self) -> None:
        """Returns once every replica has made a real token."""
        try:
            self.model = await self._unless_failed(in_daemon_thread(self._open_model))
            if not self.model.spec.pooling:
                tell(describe_speculation(self.settings, self.model.speculation))
            if self.settings.keeper and self.settings.distributed_executor_backend == "ray":
                tell("Under Ray there is no keeper or spare, so a restart loads the weights again.")
            self.admission = Admission(
                self.model, self.settings, lambda: self.capacity.max_model_len
            )
            if self.is_asleep:
                self.capacity = _asked_capacity(self.settings, self.model)
            else:
                await self._bring_up()
        finally:
            self._display.close()
        self._has_started = True

    async def sleep(self, level: int = 1, keeps_tiers: bool = False) -> None:
        """Returns once the devices are free. At level 1 the weights may wait in host memory.

        So may the cache, and with `keeps_tiers` at level 2 too.

        Open requests and new ones are deferred until `wake`, and then go on from their tokens.
        A front that has failed is as good as new afterwards. Calls to this and to `wake` must
        not overlap.
        """
        self._require_no_scaling()
        self.is_asleep = self.dispatcher.defers = True
        awake, self.replicas = self.replicas, []
        for replica in awake:
            self.dispatcher.close_lane(replica)
            self._slept_with = self.settings
        self.dispatcher.defer_unplaced()
        self._sleepers += awake
        ending = list(self._sleepers)
        if (level == 1 or keeps_tiers) and not self.failure.done():
            asked = awake if level == 1 else ending  # in turn, as each may take host memory
            ending = [replica for replica in asked if not await replica.sleep(level == 1)]
        await self._end_sleepers(ending)
        if self.failure.done() and self.failure.result().cause != Cause.SHUT_DOWN:
            self.failure = asyncio.get_running_loop().create_future()

    async def wake(self) -> None:
        """Returns once every replica has made a token. A fault leaves it asleep, and is raised.

        Open requests then stay deferred, since another try may work.
        """
        self._raise_failure()
        if not self.is_asleep:
            return
        self._is_waking, self._display = True, StartupDisplay()
        try:
            is_same = self.settings == self._slept_with
            await self._end_sleepers([r for r in self._sleepers if not (is_same and r.can_wake)])
            self.replicas, self._sleepers = self._sleepers, []
            for replica in self.replicas:
                self._starts[replica] = asyncio.get_running_loop().create_future()
                replica.wake()
            self._add_replicas(self.settings)
            await self._bring_up()
        except Exception as error:
            self._fail(fault := as_fault(error, "Waking the model"))
            await self.sleep(level=2)
            raise fault from None
        finally:
            self._is_waking = False
            self._display.close()
        self.is_asleep = False
        self.dispatcher.stop_deferring()

    async def scale(self, count: int) -> None:
        """Add replicas, or end some, whose requests go on elsewhere from their tokens."""
        self.require_ready()
        settings = replace(self.settings, data_parallel_size=count)
        check_layout(settings)
        self._require_no_scaling()
        if self.is_asleep:
            raise InspanError(Cause.NOT_READY, "The model is asleep.", "Wake it first.")
        self.is_scaling = True
        try:
            await self._end_replicas([r for r in self.replicas if r.state == "failed"])
            added = self._add_replicas(settings)
            try:
                await self._load(added)
            except InspanError as error:
                if all(r in added or r.state == "failed" for r in self.replicas):
                    self._fail(error)
                await self._end_replicas(added)
                raise
            ranked = sorted(self.replicas, key=lambda r: _SOUNDEST_FIRST.index(r.state))
            await self._end_replicas(ranked[count:])
            self.settings = settings
        finally:
            self.is_scaling = False
            self.on_change()

    def refuse_new_requests(self) -> None:
        self._is_draining = True

    def stop(self) -> None:
        error = InspanError(Cause.SHUT_DOWN, "Inspan has been shut down.", "Start it again.")
        self._fail(error)
        self.dispatcher.fail_all(error)

    def close(self) -> None:
        """Blocks until every process has ended, so the loop should have nothing left to serve."""
        self.stop()
        for replica in self.replicas + self._sleepers:
            replica.reap()

    def require_ready(self) -> None:
        """Requests are taken during a recovery too, and wait for it."""
        if not self._is_waking:
            self._raise_failure()
        if self._is_draining:
            raise InspanError(Cause.SHUT_DOWN, "Inspan is shutting down.", "Start it again.")
        if not self._has_started:
            raise InspanError(
                Cause.NOT_READY, "The model is still loading.", "Wait until /health answers 200."
            )

    async def require_health(self, seconds: float) -> None:
        """Raises unless some replica ends a step within the time, or it has been put to sleep."""
        self.require_ready()
        if self.is_asleep:
            return
        probes = [self._probe(replica) for replica in self._ready_replicas()]
        try:
            for probe in asyncio.as_completed(probes, timeout=seconds):
                if await probe:
                    return
        except asyncio.TimeoutError:
            raise InspanError(
                Cause.WORKER_STALLED,
                f"No worker has ended a step in {seconds:g} s.",
                "If this lasts, the workers are restarted. See /status.",
            ) from None
        self.require_ready()
        if not self.is_asleep:
            raise InspanError(
                Cause.NOT_READY, "The workers are restarting.", "See /status for why."
            )

    @contextlib.contextmanager
    def generate(self, jobs: Sequence[CheckedJob], streams: bool) -> Iterator[Generation]:
        self.require_ready()
        try:
            with self.dispatcher.generate(jobs, self.model.tokenizer, streams) as generation:
                self.on_change()
                yield generation
        finally:
            self.on_change()

    @property
    def _is_coming_up(self) -> bool:
        return self._is_waking or not self._has_started

    def _raise_failure(self) -> None:
        if self.failure.done():
            raise Fault.of(self.failure.result()).error()  # a fresh one, with no old traceback

    def _require_no_scaling(self) -> None:
        if self.is_scaling:
            raise InspanError(Cause.NOT_READY, "A scaling is under way.", "Wait for it to end.")

    def _open_model(self) -> ServedModel:
        require_disk_folder(self.settings)
        model = open_model(self.settings, tell)
        adapters = open_adapters(self.settings, model.spec, self._own_adapter, tell)
        return dataclasses.replace(model, adapters=adapters)

    async def _bring_up(self) -> None:
        await self._load(self.replicas)
        await self._unless_failed(asyncio.gather(*map(self._first_token, self.replicas)))

    def _probe(self, replica: Replica) -> asyncio.Future[bool]:
        """The least work that makes a token. It draws no seed, so it changes no later text."""
        return replica.probe(Request(next(self.dispatcher.ids), [0], 1, Sampling()))

    def _ready_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "ready"]

    def _add_replicas(self, settings: Settings) -> list[Replica]:
        taken = {replica.index for replica in self.replicas}
        free = [index for index in range(settings.data_parallel_size) if index not in taken]
        missing = max(0, settings.data_parallel_size - len(taken))
        strikes_on = self.dispatcher.strikes_on
        added = [Replica(index, settings, self._on_message, strikes_on) for index in free[:missing]]
        self.replicas = [*self.replicas, *added]
        self._starts |= {replica: asyncio.get_running_loop().create_future() for replica in added}
        return added

    async def _load(self, replicas: list[Replica]) -> None:
        starts = [self._starts[replica] for replica in replicas]
        own = self.model
        tokenizer_folder = str(own.tokenizer.path) if own.tokenizer else ""
        model = Model(str(own.folder), own.spec, tokenizer_folder, own.stamps, own.speculation)
        model = replace(model, company=self._company)
        for replica in replicas:
            replica.load(replace(model, lora=own.adapters.spec) if own.adapters else model)
        for start in starts:
            if fault := await self._unless_failed(start):
                raise fault.error()

    async def _first_token(self, replica: Replica) -> None:
        """Or its failure, which comes once its restarts are used up."""
        while replica.state != "failed":
            if replica.state == "ready" and await self._probe(replica):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _end_replicas(self, ending: list[Replica]) -> None:
        self.replicas = [replica for replica in self.replicas if replica not in ending]
        for replica in ending:
            replica.hang_up()
            self.dispatcher.close_lane(replica)
            del self._starts[replica]
        await asyncio.gather(*(asyncio.to_thread(replica.reap) for replica in ending))

    async def _end_sleepers(self, ending: list[Replica]) -> None:
        self._sleepers = [replica for replica in self._sleepers if replica not in ending]
        await self._end_replicas(ending)

    async def _unless_failed(self, future: asyncio.Future[_Result]) -> _Result:
        either: list[asyncio.Future[Any]] = [future, self.failure]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._raise_failure()
        return future.result()

    def _on_message(self, replica: Replica, message: Event) -> None:
        if replica in self._sleepers and not isinstance(message, Notice | Recovery):
            return  # it has no requests, and runs only until its turn to sleep comes
        if isinstance(message, Report):
            self.dispatcher.deliver(replica, message)
            if message.outputs and not self.is_busy:  # however slowly the client reads
                self.on_change()
        elif isinstance(message, Progress) and replica.index == 0 and self._is_coming_up:
            self._display.progress(message)
        elif isinstance(message, Notice):
            tell(message.text)
        elif isinstance(message, Ready):
            self._on_ready(replica, message)
        elif isinstance(message, Recovery):
            self.incidents.record(message.incident, replica.index, message.decision.remedy)
            self.dispatcher.tallies[replica.index].incidents[message.incident.cause] += 1
            self.dispatcher.close_lane(replica, message)
        elif isinstance(message, Fault):
            self._on_fault(replica, message)

    def _on_ready(self, replica: Replica, ready: Ready) -> None:
        capacities = (other.ready.capacity for other in self.replicas if other.ready)
        self.capacity = min(capacities, key=lambda capacity: capacity.max_model_len)
        self.dispatcher.open_lane(replica, ready.capacity)
        if self._starts[replica].done():
            tell(f"Replica {replica.index} is serving again.")
        else:
            self._starts[replica].set_result(None)

    def _on_fault(self, replica: Replica, fault: Fault) -> None:
        self.dispatcher.close_lane(replica)
        if self._is_coming_up or all(other.state == "failed" for other in self.replicas):
            self._fail(fault.error())
        elif self._starts[replica].done():
            tell(f"Going on without replica {replica.index}. {fault.error()}")
        else:
            self._starts[replica].set_result(fault)

    def _fail(self, error: InspanError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            if not self._is_waking:
                self.dispatcher.fail_all(error)
            for replica in self.replicas + self._sleepers:
                replica.hang_up()
            self.on_change()


def _asked_capacity(settings: Settings, model: ServedModel) -> Capacity:
    """Enough to check requests by, until a replica says what fits."""
    length = settings.max_model_len or model.spec.default_length
    return Capacity(length, settings.max_num_seqs, 0, settings.block_size, pools=(Pool(Full(), 0),))

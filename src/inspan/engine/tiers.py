"""The engine's part in the cache's tiers: deciding on them, and passing transfers on."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from inspan.core.ipc.heartbeat import WatchClock
from inspan.core.model.fallback import FALLBACK
from inspan.core.protocol.messages import Model, Start
from inspan.core.protocol.pools import Capacity, Costs, StepLimits
from inspan.core.protocol.tiers import Tiers, TierUse, Transferred
from inspan.core.version import exact_version
from inspan.engine.front_link import FrontLink
from inspan.engine.keeping import drop_tiers
from inspan.engine.workers import Workers
from inspan.scheduler.scheduler import Scheduler
from inspan.scheduler.tiers.sizing import fit_tiers

# What changes a page's bytes, and does not show in the model's spec or in a rank's layout.
_BINDING_SETTINGS = ("load_format", "quantization", "hf_overrides", "mm_processor_kwargs")
_BINDING_DIGITS = 32


def choose_tiers(
    start: Start,
    model: Model,
    limits: StepLimits,
    capacity: Capacity,
    ranks: list[Costs],
    machines: int,
) -> Tiers | None:
    """Those of the replica's last life if they still fit the model, so that their pages survive."""
    settings, before = start.settings, start.tiers
    facts = (
        settings.kv_disk_dir and exact_version(),  # a disk's pages outlive an upgrade
        model.spec.family == FALLBACK and importlib.metadata.version("transformers"),
        list(model.stamps.values()),
        model.spec,
        model.speculation.drafter,
        [repr(getattr(settings, name)) for name in _BINDING_SETTINGS],
        settings.load_format == "dummy" and settings.seed,
        limits.max_model_len,  # some rotary embeddings depend on it
        [rank.layout for rank in ranks],
    )
    digest = hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic"))
    binding = digest.hexdigest()[:_BINDING_DIGITS]
    if before and before.binding == binding:
        return before
    drop_tiers(start.keepers)
    tiers = fit_tiers(settings, capacity, ranks, binding, model.company, machines)
    return tiers and replace(tiers, replica=start.replica)


@dataclass
class _Open:
    owing: set[int]  # ranks
    answer: Transferred
    after_steps: int  # so many have ended once those that were sent before it have


class Courier:
    """Sends the scheduler's transfers to every rank, and joins their answers."""

    def __init__(
        self, scheduler: Scheduler, workers: Workers, patience: float, notify: Callable[[str], None]
    ) -> None:
        self._scheduler = scheduler
        self._workers = workers
        self._patience = patience
        self._notify = notify
        self._open: dict[int, _Open] = {}
        self._on_bus: dict[int, _Open] = {}  # the oldest first
        self._told: set[str] = set()
        self._has_news = True
        self._clock = WatchClock()
        self._since = 0.0  # the oldest of those has had its turn
        self._timeouts = 0  # the most that steps in flight have been allowed since

    def send(self, is_parting: bool = False) -> None:
        """After the plans of the same turn."""
        for transfer in self._scheduler.take_transfers():
            steps = self._steps_ended + self._scheduler.steps_in_flight
            own = _Open(set(range(self._workers.size)), Transferred(transfer.number), steps)
            self._open[transfer.number] = own
            if transfer.way in ("save", "load"):
                if not self._on_bus:
                    self._restart_clock()
                self._on_bus[transfer.number] = own
                transfer = replace(transfer, names=[], is_parting=is_parting)
            self._workers.group.send_to_all(transfer)

    def hear(self, rank: int, part: Transferred) -> None:
        """A page fails if it does on any rank. The first rank's listing stands for all."""
        assert self._scheduler.tiers
        own = self._open[part.number]
        own.owing.remove(rank)
        own.answer.failed = [*{*own.answer.failed, *part.failed}]
        own.answer.listed += part.listed if rank == 0 else []
        if part.problem and part.problem not in self._told:
            self._told.add(part.problem)
            self._notify(part.problem)
        if not own.owing:
            if self._on_bus.pop(part.number, None):
                self._restart_clock()
            self._scheduler.tiers.complete(self._open.pop(part.number).answer)
            self._has_news = True

    def take_use(self) -> TierUse | None:
        has_news, self._has_news = self._has_news, False
        return tiers.take_use() if has_news and (tiers := self._scheduler.tiers) else None

    def watch(self, step_timeouts: Iterable[int]) -> None:
        """Raises IncidentError if the bus has stalled. A disk may take as long as it likes."""
        if self._on_bus:
            oldest = next(iter(self._on_bus.values()))
            if self._steps_ended < oldest.after_steps:  # a worker may hear of it only after them
                self._restart_clock()
            self._timeouts = max(self._timeouts, sum(step_timeouts))
            if (seconds := self._clock() - self._since) > self._patience * (1 + self._timeouts):
                raise self._workers.stalled(min(oldest.owing), seconds)

    def finish(self, front: FrontLink) -> None:
        """Until the device has no more to save."""
        self.send(is_parting := not front.only_saves)
        while self._on_bus:
            self._workers.wait(front.channel)
            front.orders()  # any are for an earlier life
            for rank, message in self._workers.receive():
                if isinstance(message, Transferred):
                    self.hear(rank, message)
            self.send(is_parting)
            self._workers.watch()
            self.watch(())

    @property
    def _steps_ended(self) -> int:
        assert self._scheduler.tiers
        return self._scheduler.tiers.steps_ended

    def _restart_clock(self) -> None:
        self._since, self._timeouts = self._clock(), 0

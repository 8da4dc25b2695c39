"""What a replica has beside its engine: keepers, a spare, and what is known of their memory."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from inspan.core.host_memory import host_memory
from inspan.core.protocol.keeping import KeeperAddress
from inspan.core.protocol.messages import EngineToFront, Ready, WorkerInfo
from inspan.core.protocol.tiers import Tiers
from inspan.core.settings import Settings
from inspan.front.replicas.engine_link import EngineLink
from inspan.front.replicas.keepers import Keepers
from inspan.front.replicas.leavers import Leavers, fence, processes
from inspan.front.replicas.spare import Spare
from inspan.worker.tiers.files import erase_since

_LEAST_HOST_RESERVE = 2 << 30
_HOST_RESERVE_SHARE = 0.1  # of main memory, that sleeping models leave free
_SHORTAGE_SHARE = 0.04
_DISK_SECONDS = 10.0


class Keeping:
    """`start_spare` starts an engine that follows `holds`."""

    def __init__(
        self,
        start_spare: Callable[[Callable[[EngineToFront], None]], EngineLink],
        notify: Callable[[str], None],
    ) -> None:
        self.leavers = Leavers()
        self.spare = Spare(start_spare, self.leavers, notify)
        self.holds: Ready | None = None  # the engine whose weights and cache the keepers have
        self._notify = notify
        self._keepers: Keepers | None = None
        self._writers: set[psutil.Process] = set()
        self._has_host_copy = False

    @property
    def has_keepers(self) -> bool:
        return self._keepers is not None

    @property
    def addresses(self) -> list[KeeperAddress]:
        return self._keepers.addresses if self._keepers else []

    def describe(self) -> dict[str, object]:
        spare = self.spare
        return {
            "keeper_pids": self._keepers.pids if self._keepers else [],
            "spare": {
                "state": spare.state,
                "engine_pid": spare.engine and spare.engine.pid,
                "worker_pids": [worker.pid for worker in spare.workers],
            },
        }

    def open(self, settings: Settings) -> None:
        """Before workers that load the model start."""
        is_local = settings.distributed_executor_backend != "ray"
        if settings.keeper and is_local and not self._keepers:
            self._keepers = Keepers(settings.replica_size, self._lose_keeper)

    def note_ready(self, ready: Ready) -> None:
        if not ready.kept:
            self.end()
            return
        self.holds = ready
        self.note_writers(ready.workers)
        if ready.spare_bytes and self._keepers:
            self.spare.provide()

    def note_writers(self, workers: list[WorkerInfo]) -> None:
        """Those that may write to the memory from now on."""
        self._writers.update(processes(worker.pid for worker in workers))

    def can_pass_on(self) -> bool:
        """Whether a spare can have the memory. One that is ready needs no keeper any more."""
        can_start_one = self._keepers and not self.spare.has_given_up
        if not (self.holds and (can_start_one or self.spare.is_ready)):
            return False
        free, total = host_memory()
        # The kernel may have killed the worker to get memory, and then got none.
        if free < total * _SHORTAGE_SHARE and not any(r.parked_bytes for r in self.holds.kept):
            self._notify("The host is short of memory, so the weights and the cache are not kept.")
            return False
        return True

    def fence(self) -> asyncio.Task[bool]:
        """True once all that could write until now have ended."""
        writers, self._has_host_copy = list(self._writers), False

        async def wait() -> bool:
            if have_ended := await fence(writers):
                self._writers.difference_update(writers)
            return have_ended

        return asyncio.create_task(wait())

    def may_park(self) -> bool:
        """Whether the workers should wait with the weights in host memory."""
        kept = self.holds.kept if self.holds else []
        needed = 0 if self._has_host_copy else sum(rank.parked_bytes for rank in kept)
        self._has_host_copy = _has_room(needed) and all(rank.is_worth_parking for rank in kept)
        return self._has_host_copy

    async def free_devices(self) -> None:
        """Once the workers have ended. Named host memory stays, where there is room."""
        self._writers, self._has_host_copy = set(), False
        with contextlib.suppress(OSError):
            if keepers := self._keepers:
                await asyncio.to_thread(keepers.free_devices)
                if _has_room(0):
                    return
        self.end()

    def end(self) -> None:
        self.spare.end()
        self.holds, self._writers, self._has_host_copy = None, set(), False
        self._end_keepers()

    def _end_keepers(self) -> None:
        if self._keepers:
            self.leavers.add(self._keepers)
            self._keepers = None

    def _lose_keeper(self, pid: int) -> None:
        """Whatever maps the memory goes on having it."""
        self._end_keepers()
        self.spare.make_no_more()
        which = "after the spare has been used" if self.spare.is_ready else "next"
        self._notify(
            f"The keeper (pid {pid}) has ended or frozen. Serving goes on, but the restart that "
            f"comes {which} loads the weights again."
        )


def distrust_disk(settings: Settings, tiers: Tiers | None, since: int) -> None:
    """For a replica that ends before new workers have done so. Blocks for a bounded time."""
    if since and tiers and settings.kv_disk_dir:
        facts = Path(settings.kv_disk_dir).expanduser(), tiers.binding, tiers.replica, since
        thread = threading.Thread(target=erase_since, args=facts, name="erasing", daemon=True)
        thread.start()
        thread.join(_DISK_SECONDS)


def _has_room(size: int) -> bool:
    free, total = host_memory()
    return free - size > max(_LEAST_HOST_RESERVE, total * _HOST_RESERVE_SHARE)

"""Carrying out the engine's transfers: one thread for the bus, and one for the disk."""

import queue
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from inspan.core.errors import Fault, as_fault
from inspan.core.protocol.messages import Load
from inspan.core.protocol.pools import Capacity
from inspan.core.protocol.step import StepPlan
from inspan.core.protocol.tiers import Transfer, Transferred
from inspan.core.settings import DEFAULT_DISK_GIB
from inspan.diagnosis.startup import diagnosed
from inspan.kernels.move_pages import Planes
from inspan.worker.device import Device
from inspan.worker.kept import KeptMemory
from inspan.worker.step.pools import Pools
from inspan.worker.tiers.bus import Bus
from inspan.worker.tiers.disk import Disk
from inspan.worker.tiers.files import PageFiles, stem_of
from inspan.worker.tiers.host import HostPages

_NO_MEMORY = "The host is short of memory, so the cache's tier there stops growing for now."
_NO_STAGE = "The device has no memory left for moving the cache's pages to the host."


class Mover:
    """Until the first transfer it has no thread, and has taken no memory."""

    def __init__(
        self,
        load: Load,
        capacity: Capacity,
        device: Device,
        pools: Pools,
        memory: KeptMemory,
        send: Callable[[Transferred | Fault], None],
    ) -> None:
        tiers = capacity.tiers
        assert tiers
        self._load = load
        self._capacity = capacity
        self._tiers = tiers
        self._device = device
        self._pools = pools
        self._memory = memory
        self._send = send
        planes = [Planes(pools.tensors[pool.keeps]) for pool in capacity.pools]
        pins_for = device.torch_device if device.is_gpu else None
        self._hosts = [
            HostPages(size, own.page_bytes, partial(memory.tier, index), pins_for)
            if own.page_bytes
            else None
            for index, (size, own) in enumerate(zip(tiers.host, planes, strict=True))
        ]
        self.bus = Bus(device, planes)
        self._disk = Disk(self._open_files, self._hosts, send)
        self._queues: dict[str, queue.SimpleQueue[Callable[[], None]]] = {}

    def submit(self, transfer: Transfer) -> None:
        """On the steps' thread. It never waits for the transfer."""
        self._pools.record(StepPlan(copies=transfer.copies))
        if transfer.way not in ("save", "load"):
            self._queue("disk", partial(self._disk.carry_out, transfer, self._disk.life))
            return
        try:
            self.bus.open()
        except torch.OutOfMemoryError:
            self._send(Transferred(transfer.number, transfer.lower, _NO_STAGE))
            return
        is_ordered = self._device.is_gpu and self._capacity.pools[transfer.pool].keeps.in_place
        after = torch.cuda.current_stream().record_event() if is_ordered else None
        self._queue("bus", partial(self._cross, transfer, after))

    def abandon(self) -> None:
        """Before a sleep, when only the disk can have work left."""
        self._disk.abandon()

    def _cross(self, transfer: Transfer, after: "torch.cuda.Event | None") -> None:
        failed, to_host = [], transfer.way == "save"
        if host := self._hosts[transfer.pool]:
            ranks = len(self._load.placement.ranks)
            leaves = self._memory.unparked_bytes * ranks * transfer.is_parting
            failed = host.prepare(transfer.lower, leaves if to_host else None)
            pairs = dict(zip(transfer.lower, transfer.upper, strict=True))
            for page in failed:
                del pairs[page]
            if pairs:
                self.bus.copy(transfer.pool, host, [*pairs.items()], to_host, after)
        self._send(Transferred(transfer.number, failed, _NO_MEMORY if failed else ""))

    def _open_files(self, pool: int) -> PageFiles:
        settings, tiers, host = self._load.settings, self._tiers, self._hosts[pool]
        return PageFiles(
            Path(settings.kv_disk_dir or "").expanduser(),
            int((settings.kv_disk_size or DEFAULT_DISK_GIB) * 2**30),
            tiers.binding,
            stem_of(tiers.replica, self._load.placement.rank, pool),
            tiers.disk[pool],
            host.page_bytes if host else 0,
        )

    def _queue(self, name: str, job: Callable[[], None]) -> None:
        if name not in self._queues:
            jobs = self._queues[name] = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[jobs], name=name, daemon=True).start()
        self._queues[name].put(job)

    @torch.inference_mode()
    def _work(self, jobs: "queue.SimpleQueue[Callable[[], None]]") -> None:
        try:
            if self._device.is_gpu:
                torch.cuda.set_device(self._device.torch_device)
            while True:
                jobs.get()()
        except Exception as error:
            traceback.print_exception(error)
            self._send(Fault.of(as_fault(diagnosed(error), "Moving the cache's pages")))

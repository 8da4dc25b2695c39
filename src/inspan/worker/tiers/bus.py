"""Copying pages between a device's pools and host memory."""

import torch
from torch import Tensor

from inspan.kernels.move_pages import Planes, move_pages, move_pages_reference
from inspan.kernels.suite import TRITON
from inspan.worker.device import Device
from inspan.worker.tiers.host import HostPages

_STAGE_BYTES = 64 << 20


class Bus:
    """A GPU's kernel gathers pages on a stage, and its copy engine crosses the bus.

    A kernel that read host memory itself would keep processors from the steps all that time.
    """

    def __init__(self, device: Device, planes: list[Planes]) -> None:
        self._device = device
        self._planes = planes
        self._move = move_pages if device.kernels is TRITON else move_pages_reference
        self._stream = torch.cuda.Stream(device.torch_device, -1) if device.is_gpu else None
        self._stage: Tensor | None = None

    def rehearse(self) -> None:
        """Only to compile."""
        for planes in self._planes:
            if planes.page_bytes:
                self._move_one(planes, self._empty(planes.page_bytes))

    def open(self) -> None:
        """On the steps' thread, since two threads cannot load kernels at once."""
        if self._stream and self._stage is None:
            with torch.cuda.stream(self._stream):
                stage = self._empty(max(_STAGE_BYTES, *(own.page_bytes for own in self._planes)))
                for planes in self._planes:
                    if planes.page_bytes:
                        self._move_one(planes, stage[: planes.page_bytes])
            self._stage = stage

    def copy(
        self,
        pool: int,
        host: HostPages,
        pairs: list[tuple[int, int]],
        to_host: bool,
        after: "torch.cuda.Event | None",
    ) -> None:
        """Each pair is a page of the host and one of the device. Returns once they are there."""
        planes, (lower, upper) = self._planes[pool], zip(*sorted(pairs), strict=True)
        if self._stream is None:
            pages = torch.tensor(upper)
            for part, run in host.runs(lower):
                move_pages_reference(planes, pages[part], run, to_host)
            return
        assert self._stage is not None
        most = len(self._stage) // planes.page_bytes
        with torch.cuda.stream(self._stream):
            if after:
                self._stream.wait_event(after)
            for start in range(0, len(pairs), most):
                own = upper[start : start + most]
                pages = torch.tensor(own, pin_memory=True).to(self._stage.device, non_blocking=True)
                stage = self._stage[: len(own) * planes.page_bytes].view(len(own), -1)
                if to_host:
                    self._move(planes, pages, stage, True)
                for part, run in host.runs(lower[start : start + most]):
                    target, source = (run, stage[part]) if to_host else (stage[part], run)
                    target.copy_(source, non_blocking=True)
                if not to_host:
                    self._move(planes, pages, stage, False)
            done = torch.cuda.Event(blocking=True)
            done.record(self._stream)
        done.synchronize()

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device.torch_device)

    def _move_one(self, planes: Planes, stage: Tensor) -> None:
        pages = torch.zeros(1, dtype=torch.int64, device=stage.device)
        self._move(planes, pages, stage[None], True)

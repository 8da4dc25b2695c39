"""Serving any device with a group that works on host memory and waits for its peers."""

import queue
import threading
from collections import deque

import torch
from torch import Tensor

from inspan.transport.group import Group


class Staged:
    """A GPU's tensors go through pinned copies. Sends finish on a thread of their own."""

    def __init__(self, host: Group) -> None:
        self._host = host
        self._unsent: queue.SimpleQueue[tuple[Tensor, torch.cuda.Event | None]] | None = None
        self._sent: deque[Tensor] = deque()
        self._failure: Exception | None = None

    def all_reduce(self, x: Tensor) -> None:
        if x.is_cpu:
            self._host.all_reduce(x)
        else:
            staged = _pinned_like(x).copy_(x)
            self._host.all_reduce(staged)
            x.copy_(staged, non_blocking=True)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if x.is_cpu:
            self._host.all_gather(x, out)
        else:
            staged = _pinned_like(out)
            self._host.all_gather(_pinned_like(x).copy_(x), staged)
            out.copy_(staged, non_blocking=True)

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        if x.is_cpu:
            self._host.gather(x, out)
        elif out is None:
            self._host.gather(_pinned_like(x).copy_(x), None)
        else:
            staged = _pinned_like(out)
            self._host.gather(_pinned_like(x).copy_(x), staged)
            out.copy_(staged, non_blocking=True)

    def send(self, x: Tensor) -> None:
        self.check()
        self._sent.clear()
        if self._unsent is None:
            self._unsent = queue.SimpleQueue()
            threading.Thread(target=self._send_all, name="sender", daemon=True).start()
        if x.is_cpu:
            self._unsent.put((x.clone(), None))
        else:
            staged = _pinned_like(x).copy_(x, non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record()
            self._unsent.put((staged, copied))

    def receive(self, into: Tensor) -> None:
        if into.is_cpu:
            self._host.receive(into)
        else:
            staged = _pinned_like(into)
            self._host.receive(staged)
            into.copy_(staged, non_blocking=True)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _send_all(self) -> None:
        assert self._unsent is not None
        try:
            while True:
                self._send_one(*self._unsent.get())
        except Exception as error:
            self._failure = error

    def _send_one(self, x: Tensor, copied: torch.cuda.Event | None) -> None:
        if copied:
            torch.cuda.set_device(copied.device)  # or this thread would open GPU 0
            copied.synchronize()
        self._host.send(x)
        if copied:
            # Freeing pinned memory records an event on the stream, which may be capturing now.
            self._sent.append(x)


def _pinned_like(x: Tensor) -> Tensor:
    """PyTorch caches these, and reuses none before the copies that touch it have ended."""
    return torch.empty(x.shape, dtype=x.dtype, pin_memory=True)

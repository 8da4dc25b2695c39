"""Serving any device with a group that works on host memory and waits for its peers."""

import queue
import threading
from collections import deque

import torch
from torch import Tensor

from inspan.transport.gloo import GlooGroup
from inspan.transport.wire_group import WireGroup


class Staged:
    """A GPU's tensors go through pinned copies. Sends finish on a thread of their own."""

    def __init__(self, host: GlooGroup | WireGroup) -> None:
        self._host = host
        self._unsent: queue.SimpleQueue[tuple[Tensor, torch.cuda.Event | None]] | None = None
        self._sent: deque[Tensor] = deque()
        self._failure: Exception | None = None

    def all_reduce(self, x: Tensor) -> None:
        self._host.all_reduce(staged := _on_host(x))
        _copy_back(staged, x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._host.all_gather(_on_host(x), staged := _host_room(out))
        _copy_back(staged, out)

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        if out is None:
            self._host.gather(_on_host(x), None)
        else:
            self._host.gather(_on_host(x), staged := _host_room(out))
            _copy_back(staged, out)

    def send(self, x: Tensor) -> None:
        self.check()
        self._sent.clear()
        if self._unsent is None:
            self._unsent = queue.SimpleQueue()
            threading.Thread(target=self._send_all, name="sender", daemon=True).start()
        if x.is_cpu:
            self._unsent.put((x.clone(), None))
        else:
            staged = _host_room(x).copy_(x, non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record()
            self._unsent.put((staged, copied))

    def receive(self, into: Tensor) -> None:
        self._host.receive(staged := _host_room(into))
        _copy_back(staged, into)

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


def _host_room(x: Tensor) -> Tensor:
    """PyTorch caches pinned memory, and reuses none before the copies that touch it have ended."""
    return x if x.is_cpu else torch.empty(x.shape, dtype=x.dtype, pin_memory=True)


def _on_host(x: Tensor) -> Tensor:
    return x if x.is_cpu else _host_room(x).copy_(x)


def _copy_back(staged: Tensor, x: Tensor) -> None:
    if staged is not x:
        x.copy_(staged, non_blocking=True)

"""Threads for the work on grammars, and how the step loop hears from them."""

import contextlib
import functools
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from inspan.core.ipc.channel import Channel

Job = Callable[[], None]
_SWITCH_SECONDS = 100e-6  # how long the step loop may have to wait for the GIL; 5 ms by default
# llguidance recurses along a chain of rules, and a usual stack would overflow and end the engine.
COMPILER_STACK_BYTES = 512 << 20


class Pool:
    """Unlike an executor's, these threads do not keep the process alive through a slow job."""

    def __init__(self, threads: int, ring: Callable[[], None], stack_bytes: int = 0) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._ring = ring
        self.submit = self._jobs.put
        usual = threading.stack_size(stack_bytes)
        for _ in range(threads):
            threading.Thread(target=self._work, name="grammar", daemon=True).start()
        threading.stack_size(usual)

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            if self._jobs.empty():
                self._ring()


class Threads:
    """Each kind of work has its own pool, so that quick jobs never queue behind slow ones."""

    def __init__(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._ear, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._replies: deque[Job] = deque()
        self.bell: Channel[Any] = Channel(self._ear, None)  # readable once there are replies
        self.compiling = Pool(16, self._ring, COMPILER_STACK_BYTES)
        self.quick_masks = Pool(3, self._ring)
        self.slow_masks = Pool(4, self._ring)

    def reply(self, job: Job) -> None:
        """Leave a job for the step loop."""
        self._replies.append(job)

    def run_replies(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._ear.recv(1 << 16)
        while self._replies:
            self._replies.popleft()()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._clapper.send(b"\0")


shared_threads = functools.cache(Threads)  # they outlast the workers' restarts

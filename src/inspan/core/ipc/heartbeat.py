"""How a process shows its parent that it is alive, and whether it is getting anywhere."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, Protocol

import msgspec

from inspan.core.ipc.channel import Channel

BEAT_SECONDS = 0.5
LEAST_STALL_SECONDS = 5 * BEAT_SECONDS  # however sure the watcher is
Phase = Literal[
    "importing",
    "waiting",
    "opening its device",
    "connecting",
    "loading",
    "compiling",
    "warming up",
    "sizing",
    "capturing",
    "serving",
]


class Pulse(msgspec.Struct, frozen=True, tag=True):
    """A process whose pulse changes, in more than `worked`, is making progress."""

    phase: Phase = "importing"
    ticks: int = 0
    steps: int = 0  # launched
    collectives: int = 0  # begun
    in_collective: bool = False
    is_gpu: bool = False
    worked: float = 0.0  # its device's seconds, which leave out any wait for a core
    group: tuple[int, ...] = ()  # the ranks that it is joining or in a call with, or that failed it


class Counts(Protocol):
    begun: int
    ended: int
    group: tuple[int, ...]


class Heartbeat:
    """Beats from a thread, so silence means that the process is frozen or its GIL is stuck."""

    def __init__(self, parent: Channel[Any]) -> None:
        self.steps = 0
        self.is_gpu = False
        self.awaits_device = False
        self.collectives: Counts | None = None
        self._parent = parent
        self._phase: Phase = "importing"
        self._joining: tuple[int, ...] = ()
        self._ticks = 0
        self._worked = 0.0
        self._cpu_clock: int | None = None
        threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True).start()

    def enter(self, phase: Phase) -> None:
        self._phase = phase
        self.beat()  # at once, so that a crash is put down to the right phase

    def joining(self, group: tuple[int, ...]) -> None:
        self._joining = group
        self.beat()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For another rank, which is then the one to be watched."""
        phase = self._phase
        self.enter("waiting")
        yield
        self.enter(phase)

    def time_this_thread(self) -> None:
        """Its CPU time is the work of a worker that has no GPU."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._worked = time.thread_time()

    def tick(self) -> None:
        self._ticks += 1

    def beat(self) -> None:
        links = self.collectives
        begun, ended = (links.begun, links.ended) if links else (0, 0)
        group = links.group if links else self._joining
        counts = self._ticks, self.steps, begun, begun > ended
        self._parent.send(Pulse(self._phase, *counts, self.is_gpu, self._worked, group))

    def _keep_beating(self) -> None:
        while True:
            if self._cpu_clock is not None:
                self._worked = time.clock_gettime(self._cpu_clock)
            elif self.awaits_device:
                self._worked += BEAT_SECONDS
            if self._parent.has_unsent:  # a parent that does not read needs no more of them
                self._parent.flush()
            else:
                self.beat()
            time.sleep(BEAT_SECONDS)


class WatchClock:
    """Seconds for which the watcher itself was running, so that a suspend is nobody's stall."""

    _LONGEST_GAP = 4 * BEAT_SECONDS

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, self._LONGEST_GAP)
        self._last = now
        return self._seconds

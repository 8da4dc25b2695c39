"""An engine process, as an event loop sees it. Only `reap` waits."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from inspan.core.errors import Cause, Fault
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.ipc.heartbeat import LEAST_STALL_SECONDS, Pulse, WatchClock
from inspan.core.ipc.process import KILLED, Child, activity
from inspan.core.protocol.messages import EngineToFront, FrontToEngine, Incident, Ready, Standby
from inspan.core.settings import DEFAULT_STALL_SECONDS

_GRACE_SECONDS = 15.0  # the engine first waits for its workers to give back their devices
_WATCH_SECONDS = 1.0
_INQUEST_SECONDS = 8.0  # its loop stands still while it looks into a breakdown
_START_SILENCE = 100.0  # importing a cluster's client holds the GIL


class EngineLink:
    """An engine that dies, stalls or meets a bug is ended, and an Incident is its last message.

    From its Ready to its next Incident, a pulse that does not change is a stall too.
    """

    def __init__(
        self, on_message: Callable[[EngineToFront], None], stall_timeout: float | None
    ) -> None:
        self.is_open = True
        self.on_message = on_message
        self._stall_timeout = stall_timeout
        self._loop = asyncio.get_running_loop()
        self._child: Child[EngineToFront | Pulse] = Child("inspan.engine", EngineToFront | Pulse)
        self._channel = self._child.channel
        self._clock = WatchClock()
        self._heard = self._moved = self._clock()
        self._pulse: Pulse | None = None
        self._is_serving = False
        self._is_kept = False
        self._ending: threading.Thread | None = None
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch)
        self.pid = self._child.pid
        self._loop.add_reader(self._channel.fileno(), self._read)

    def send(self, message: FrontToEngine) -> None:
        if self.is_open:
            self._channel.send(message)
            if self._channel.has_unsent:
                self._loop.add_writer(self._channel.fileno(), self._write)

    def hang_up(self) -> None:
        """Tell it to end, and hear no more of it. `reap` waits for the end."""
        self.on_message = lambda _: None
        if self._detach():
            for number in (signal.SIGTERM, signal.SIGCONT):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)

    def reap(self) -> None:
        if self._ending:
            self._ending.join()
        self._child.stop(_GRACE_SECONDS)

    def _detach(self) -> bool:
        was_open, self.is_open = self.is_open, False
        if was_open:
            self._timer.cancel()
            self._loop.remove_reader(self._channel.fileno())
            self._loop.remove_writer(self._channel.fileno())
        return was_open

    def _write(self) -> None:
        self._channel.flush()
        if not self._channel.has_unsent:
            self._loop.remove_writer(self._channel.fileno())

    def _read(self) -> None:
        try:
            messages = self._channel.receive()
        except ChannelClosed:
            fix = "Signal 9 often means that the host ran out of memory: see `dmesg`."
            self._end(lambda: self._incident(self._child.stop(grace_seconds=2), fix))
            return
        self._heard = self._clock()
        for message in messages:
            if message != self._pulse:
                self._moved = self._heard
            if isinstance(message, Pulse):
                self._pulse = message
            elif isinstance(message, Fault) and message.cause == Cause.INTERNAL_ERROR:
                self._end(partial(self._examine_bug, message))
            else:
                if isinstance(message, Ready | Standby | Incident):
                    self._is_serving = not isinstance(message, Incident)
                    is_kept = isinstance(message, Ready) and bool(message.kept)
                    self._is_kept = is_kept or isinstance(message, Standby)
                self.on_message(message)

    def _watch(self) -> None:
        silence = self._clock() - self._heard
        standstill = self._clock() - self._moved if self._is_serving else 0
        timeout = self._stall_timeout or DEFAULT_STALL_SECONDS
        patience = max(timeout, 0 if self._is_serving else _START_SILENCE)
        is_overdue = self._is_kept and not self._stall_timeout and silence > LEAST_STALL_SECONDS
        is_frozen = is_overdue and activity(self.pid) == "stopped"
        if is_frozen or max(silence, standstill - _INQUEST_SECONDS) > patience:
            self._end(partial(self._examine_stall, max(silence, standstill)))
        else:
            self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch)

    def _end(self, examine: Callable[[], Incident]) -> None:
        """`examine` takes seconds, in which the loop must serve the other replicas."""

        def run() -> None:
            incident = examine()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(lambda: self.on_message(incident))

        if self._detach():
            self._ending = threading.Thread(target=run, name="ending an engine", daemon=True)
            self._ending.start()

    def _examine_stall(self, seconds: float) -> Incident:
        is_stopped = activity(self.pid) == "stopped"
        stack = self._child.examine()
        self._child.stop(grace_seconds=0)
        fix = "If the machine is only slow, raise --stall-timeout."
        incident = self._incident(f"made no progress for {seconds:.0f} s", fix, stack)
        return replace(incident, is_contained=is_stopped)

    def _examine_bug(self, fault: Fault) -> Incident:
        self._child.stop(_GRACE_SECONDS)
        return Incident(cause=fault.cause, seen=fault.seen, fix=fault.fix, pid=self.pid)

    def _incident(self, how: str, fix: str, stack: str = "") -> Incident:
        seen, cause = f"The engine (pid {self.pid}) {how}.", Cause.ENGINE_DIED.value
        return Incident(
            cause=cause, seen=seen, fix=fix, pid=self.pid, stack=stack, is_contained=how == KILLED
        )

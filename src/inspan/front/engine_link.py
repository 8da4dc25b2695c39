"""An engine process, as an event loop sees it."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from inspan.core.channel import ChannelClosed
from inspan.core.errors import Cause
from inspan.core.heart import Pulse, WatchClock
from inspan.core.messages import EngineToFront, FrontToEngine, Incident, Ready
from inspan.core.process import Child

_GRACE_SECONDS = 15.0  # the engine first waits for its workers to give back their devices
_WATCH_SECONDS = 1.0
_INQUEST_SECONDS = 8.0  # its loop stands still while it looks into a breakdown


class EngineLink:
    """`on_loss` is called if the engine dies, or is silent for `patience` seconds and is killed.

    From its Ready to its next Incident, a pulse that does not change is silence too.
    """

    def __init__(
        self,
        on_message: Callable[[EngineToFront], None],
        on_loss: Callable[[Incident], None],
        patience: float,
    ) -> None:
        self.patience = patience
        self._on_message = on_message
        self._on_loss = on_loss
        self._loop = asyncio.get_running_loop()
        self._child: Child[EngineToFront] = Child("inspan.engine", EngineToFront)
        self._channel = self._child.channel
        self._is_open = True
        self._clock = WatchClock()
        self._heard = self._moved = self._clock()
        self._pulse: Pulse | None = None
        self._is_serving = False
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch)
        self.pid = self._child.pid
        self._loop.add_reader(self._channel.fileno(), self._read)

    def send(self, message: FrontToEngine) -> None:
        if self._is_open:
            self._channel.send(message)
            if self._channel.has_unsent:
                self._loop.add_writer(self._channel.fileno(), self._write)

    def hang_up(self) -> None:
        """Tell it to end. `reap` waits for that."""
        if self._detach():
            for number in (signal.SIGTERM, signal.SIGCONT):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)

    def reap(self) -> None:
        self._child.stop(_GRACE_SECONDS)

    def _detach(self) -> bool:
        was_open, self._is_open = self._is_open, False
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
            self._detach()
            self._lose(
                Cause.ENGINE_DIED,
                self._child.stop(grace_seconds=2),
                "Signal 9 often means that the host ran out of memory: see `dmesg`.",
            )
            return
        self._heard = self._clock()
        for message in messages:
            if message != self._pulse:
                self._moved = self._heard
            if isinstance(message, Pulse):
                self._pulse = message
            elif self._is_open:
                if isinstance(message, Ready | Incident):
                    self._is_serving = isinstance(message, Ready)
                self._on_message(message)

    def _watch(self) -> None:
        silence = self._clock() - self._heard
        standstill = self._clock() - self._moved if self._is_serving else 0
        if max(silence, standstill - _INQUEST_SECONDS) <= self.patience:
            self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch)
            return
        self._detach()
        stack = self._child.examine()
        self._child.stop(grace_seconds=0)
        fix = "If the machine is only slow, raise --stall-timeout."
        self._lose(
            Cause.ENGINE_DIED, f"made no progress for {max(silence, standstill):.0f} s", fix, stack
        )

    def _lose(self, cause: Cause, how: str, fix: str, stack: str = "") -> None:
        seen = f"The engine (pid {self.pid}) {how}."
        self._on_loss(Incident(cause=cause.value, seen=seen, fix=fix, pid=self.pid, stack=stack))

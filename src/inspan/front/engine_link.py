"""An engine process, as an event loop sees it."""

import asyncio
from collections.abc import Callable

from inspan.core.channel import ChannelClosed
from inspan.core.errors import Cause, Fault
from inspan.core.messages import EngineToFront, FrontToEngine
from inspan.core.process import Child

_GRACE_SECONDS = 15.0  # the engine first waits for its worker to give back the device


class EngineLink:
    """`on_message` gets a Fault if the engine dies."""

    def __init__(self, on_message: Callable[[EngineToFront], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._child: Child[EngineToFront] = Child("inspan.engine", EngineToFront)
        self._channel = self._child.channel
        self._ending: str | None = None
        self.pid = self._child.pid
        self._loop.add_reader(self._channel.fileno(), self._read)

    def send(self, message: FrontToEngine) -> None:
        if self._ending is None:
            self._channel.send(message)
            if self._channel.has_unsent:
                self._loop.add_writer(self._channel.fileno(), self._write)

    def stop(self) -> str:
        """Says how the process ended."""
        if self._ending is None:
            self._loop.remove_reader(self._channel.fileno())
            self._loop.remove_writer(self._channel.fileno())
            self._ending = self._child.stop(_GRACE_SECONDS)
        return self._ending

    def _write(self) -> None:
        self._channel.flush()
        if not self._channel.has_unsent:
            self._loop.remove_writer(self._channel.fileno())

    def _read(self) -> None:
        try:
            messages = self._channel.receive()
        except ChannelClosed:
            seen = f"The engine (pid {self.pid}) {self.stop()}."
            fix = "Start again. Signal 9 often means that the host ran out of memory: see `dmesg`."
            messages = [Fault(Cause.ENGINE_DIED.value, seen, fix)]
        for message in messages:
            self._on_message(message)

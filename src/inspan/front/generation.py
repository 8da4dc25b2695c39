"""The completions that one call asked for, and waiting on them."""

import asyncio
from collections.abc import AsyncIterator

from inspan.core.errors import InspanError
from inspan.front.completion import Completion, Delta


class Generation:
    """Every wait here ends, since stalls and restarts are bounded and then reach `fail`."""

    def __init__(self, completions: list[Completion], streams: bool) -> None:
        self.completions = completions
        self._streams = streams
        self._unfinished = len(completions)
        self._changed: dict[int, Completion] = {}
        self._error: InspanError | None = None
        self._wake = asyncio.Event()

    def note_change(self, completion: Completion) -> None:
        if completion.finish_reason:
            self._unfinished -= 1
        if self._streams or completion.finish_reason:
            self._changed[completion.index] = completion
            self._wake.set()

    def fail(self, error: InspanError) -> None:
        self._error = error
        self._wake.set()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """A slow reader gets fewer, larger deltas. Without `streams`, each is a whole choice."""
        while self._unfinished or self._changed:
            await self._wake.wait()
            changed, self._changed = self._changed, {}
            if not self._error:
                self._wake.clear()
            elif not changed:
                raise self._error
            yield [completion.take_delta() for completion in changed.values()]

    async def whole(self) -> list[Delta]:
        """Each choice in order, once all have ended."""
        assert not self._streams
        deltas = [delta async for batch in self.deltas() for delta in batch]
        return sorted(deltas, key=lambda delta: delta.index)

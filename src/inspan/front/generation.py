"""The completions that one call asked for, and waiting on them."""

import asyncio
from collections.abc import AsyncIterator

from inspan.core.errors import InspanError, RequestError
from inspan.front.completion import Completion, Delta


class Generation:
    """Every wait here ends, since stalls and restarts are bounded and then reach `fail`."""

    def __init__(self, completions: list[Completion], streams: bool) -> None:
        self.completions = completions
        self._streams = streams
        self._unfinished = len(completions)
        self._changed: dict[int, Completion] = {}
        self._error: InspanError | RequestError | None = None
        self._compiling = {c.index for c in completions if c.request.constraint}
        self._wake = asyncio.Event()
        self._compiled = asyncio.Event()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def unsent_tokens(self) -> int:
        return sum(len(c.tokens) - self._streams * c.tokens_taken for c in self.completions)

    def note_compiled(self, completion: Completion) -> None:
        self._compiling.discard(completion.index)
        self._compiled.set()

    def note_change(self, completion: Completion) -> None:
        if completion.finish_reason:
            self._unfinished -= 1
        if self._streams or completion.finish_reason:
            self._changed[completion.index] = completion
            self._wake.set()

    def fail(self, error: InspanError | RequestError) -> None:
        self._error = error
        self._wake.set()
        self._compiled.set()

    async def accepted(self) -> None:
        """Await this before starting a stream: it raises if the engine refuses a grammar."""
        while self._compiling:
            if self._error:
                raise self._error
            self._compiled.clear()
            await self._compiled.wait()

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

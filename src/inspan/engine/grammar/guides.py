"""Steering constrained requests through the step loop, which never waits on a grammar.

A request reaches the scheduler once its grammar is compiled and its first mask is ready. From then
on its rows are planned ahead like any other, and each mask is made while the device runs the
forward pass. If one is late the step goes on without it: that row is void, and the request is
queued again with the mask in hand. After a slow mask, a request is planned only once each is ready.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from inspan.core.deadline import Deadline
from inspan.core.ipc.channel import Channel
from inspan.core.protocol.request import Constraint, Output, Request, Sampling
from inspan.core.protocol.step import Masks
from inspan.engine.grammar.threads import Threads, shared_threads
from inspan.scheduler.scheduler import Scheduler

_COMPILE_SECONDS = 60.0
_STEP_PATIENCE = 20e-3
_ROW_PATIENCE = 0.2e-3
_SLOW_MASK_SECONDS = 3e-3
_WARY_TOKENS = 16
_LONGEST_REASON = 1000
_NAMES = {"json": "JSON schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


class Matcher(Protocol):
    has_begun: bool

    def feed(self, token: int) -> None: ...

    def mask(self) -> bytes | None: ...


Compiler = Callable[[Constraint], Callable[[Sampling], Matcher]]


@dataclass(eq=False, slots=True)
class _Guide:
    request: Request
    output: list[int]
    matcher: Matcher | None = None
    mask: bytes | None = None  # None before the marker
    mask_index: int = -1  # which token of the output it is for
    wary_until: int = 0
    is_scheduled: bool = False


class Guides:
    """False while it has no request, and the step loop then leaves it alone."""

    def __init__(
        self,
        scheduler: Scheduler,
        compiler: Compiler,
        threads: Callable[[], Threads] = shared_threads,
    ) -> None:
        self._scheduler = scheduler
        self._compiler = compiler
        self._threads = threads
        self._guides: dict[int, _Guide] = {}
        self._compiling: dict[_Guide, Deadline] = {}
        self._owed: list[tuple[int, _Guide, int]] = []  # row, whose it is, index in the output
        self._due: Deadline | None = None
        self._outputs: list[Output] = []

    def __bool__(self) -> bool:
        return bool(self._guides or self._owed)

    @property
    def bell(self) -> Channel[Any]:
        return self._threads().bell

    @property
    def owes_masks(self) -> bool:
        return bool(self._owed)

    @property
    def seconds_to_wait(self) -> float | None:
        return self._due.remaining if self._due else None

    def add(self, requests: list[Request]) -> None:
        alike = defaultdict(list)
        for request in requests:
            assert request.constraint
            guide = self._guides[request.id] = _Guide(request, list(request.output))
            self._compiling[guide] = Deadline("its compiling", _COMPILE_SECONDS)
            alike[request.constraint].append(guide)
        for constraint, guides in alike.items():
            self._threads().compiling.submit(functools.partial(self._compile, constraint, guides))

    def drop(self, request_id: int) -> None:
        if guide := self._guides.pop(request_id, None):
            self._compiling.pop(guide, None)

    def follow(self, outputs: list[Output]) -> list[Output]:
        """Start on the masks that follow these tokens. Returns what the grammars have to say."""
        threads = self._threads()
        for output in outputs:
            if output.finish_reason or output.fault:
                self.drop(output.request_id)
            elif guide := self._guides.get(output.request_id):
                guide.output += output.tokens
                is_wary = len(guide.output) < guide.wary_until
                pool = threads.slow_masks if is_wary else threads.quick_masks
                pool.submit(functools.partial(self._advance, guide, output.tokens))
        threads.run_replies()
        while self._compiling:
            oldest, deadline = next(iter(self._compiling.items()))
            if not deadline.passed:
                break
            self._refuse(oldest, f"it did not compile in {_COMPILE_SECONDS:g} s")
        said, self._outputs = self._outputs, []
        return said

    def owe_masks(self) -> bool:
        """Whether the newest plan must wait for masks. Until it has them, plan no other."""
        self._owed = [
            (row, self._guides[request_id], index)
            for row, request_id, index in self._scheduler.newest_draws()
            if request_id in self._guides
        ]
        return bool(self._owed)

    def take_masks(self) -> Masks | None:
        """Those that are owed, once all are ready or it is too late for the rest."""
        owed = [entry for entry in self._owed if self._is_open(entry[1])]
        if missing := [(guide, index) for _, guide, index in owed if guide.mask_index < index]:
            if self._due is None and all(len(guide.output) == index for guide, index in missing):
                self._due = Deadline("masks", _STEP_PATIENCE + _ROW_PATIENCE * len(owed))
            if self._due is None or not self._due.passed:
                return None
        self._owed, self._due = [], None
        rows_by_mask = defaultdict(list)
        for row, guide, index in owed:
            if guide.mask_index < index:
                self._scheduler.abort(guide.request.id)
                guide.is_scheduled, guide.wary_until = False, index + _WARY_TOKENS
                continue
            if guide.mask:
                rows_by_mask[guide.mask].append(row)
            if index + 1 < guide.wary_until:
                self._scheduler.pause(guide.request.id, True)
        return Masks(list(rows_by_mask), list(rows_by_mask.values()))

    def _compile(self, constraint: Constraint, guides: list[_Guide]) -> None:
        """In a thread."""
        try:
            if not any(map(self._is_open, guides)):
                return
            new_matcher = self._compiler(constraint)
            for guide in filter(self._is_open, guides):
                guide.matcher = new_matcher(guide.request.sampling)
                self._advance(guide, guide.request.output)
        except BaseException as error:  # a panic in Rust is no Exception
            for guide in guides:
                self._threads().reply(functools.partial(self._refuse, guide, str(error)))

    def _advance(self, guide: _Guide, tokens: list[int]) -> None:
        """In a thread."""
        matcher, start = guide.matcher, time.thread_time()
        assert matcher
        try:
            for token in tokens:
                matcher.feed(token)
            mask = matcher.mask() if matcher.has_begun else None
        except BaseException as error:
            self._threads().reply(functools.partial(self._refuse, guide, str(error)))
            return
        if matcher.has_begun and mask is None:
            self._threads().reply(functools.partial(self._finish, guide))
        else:
            is_slow = time.thread_time() - start > _SLOW_MASK_SECONDS
            self._threads().reply(functools.partial(self._keep_mask, guide, mask, is_slow))

    def _keep_mask(self, guide: _Guide, mask: bytes | None, is_slow: bool) -> None:
        if not self._is_open(guide):
            return
        request = guide.request
        guide.mask, guide.mask_index = mask, len(guide.output)
        if is_slow:
            guide.wary_until = guide.mask_index + _WARY_TOKENS
        if guide.is_scheduled:
            self._scheduler.pause(request.id, False)
        elif self._compiling.pop(guide, None):
            self._outputs.append(Output(request.id, []))
            self._scheduler.add(request)
        else:
            self._scheduler.add(replace(request, output=list(guide.output), is_urgent=True))
        guide.is_scheduled = True

    def _finish(self, guide: _Guide) -> None:
        if guide.output:
            self._end(guide, Output(guide.request.id, [], finish_reason="stop"))
        else:
            self._refuse(guide, "it allows only the empty text")

    def _refuse(self, guide: _Guide, reason: str) -> None:
        assert guide.request.constraint
        name = _NAMES[guide.request.constraint.kind]
        how = f"failed after {len(guide.output)} tokens" if guide.output else "cannot be used"
        refusal = f"The {name} {how}: {reason.strip()[:_LONGEST_REASON]}"
        self._end(guide, Output(guide.request.id, [], refusal=refusal))

    def _end(self, guide: _Guide, last: Output) -> None:
        if self._is_open(guide):
            self.drop(guide.request.id)
            self._scheduler.abort(guide.request.id)
            self._outputs.append(last)

    def _is_open(self, guide: _Guide) -> bool:
        return self._guides.get(guide.request.id) is guide

"""Compiling each new grammar first in a process that can be ended.

A few hundred bytes can cost llguidance minutes and gigabytes, and a thread cannot be stopped.
"""

import contextlib
import functools
import signal
import threading
from queue import Empty, SimpleQueue

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits

from inspan.core.deadline import Deadline
from inspan.core.ipc.channel import Channel, ChannelClosed, wait
from inspan.core.ipc.process import Child, channel_to_parent
from inspan.core.protocol.request import Constraint
from inspan.engine.grammar.schemas import bytes_as_tokens
from inspan.engine.grammar.sources import grammar_of
from inspan.engine.grammar.threads import COMPILER_STACK_BYTES

LIMITS = LLParserLimits(verbose_errors=False)
_CPU_SECONDS = 0.75
_PATIENCE_SECONDS = 60.0  # however busy the machine is
_MOST_IDLE = 4
_MOST_KEPT_BYTES = 100 << 20


class _Verdict(msgspec.Struct):
    grammar: str = ""
    problem: str = ""


_idle: SimpleQueue[Child[_Verdict]] = SimpleQueue()


@functools.lru_cache(maxsize=32)
def proven_grammar(constraint: Constraint) -> str:
    """Raises ValueError if the constraint is invalid, or takes too long to compile."""
    child = _idle_child() or Child(__name__, _Verdict)
    child.channel.send(constraint)
    try:
        verdict = _verdict_of(child.channel)
    except (ChannelClosed, TimeoutError):
        child.stop(0)
        raise ValueError(
            f"it takes over {_CPU_SECONDS:g} s to compile. Make it smaller or simpler."
        ) from None
    if (
        _idle.qsize() < _MOST_IDLE
        and psutil.Process(child.pid).memory_info().rss < _MOST_KEPT_BYTES
    ):
        _idle.put(child)
    else:
        child.stop(0)
    if verdict.problem:
        raise ValueError(verdict.problem)
    return verdict.grammar


def require_no_error(parser: LLMatcher) -> None:
    if parser.is_error():
        raise ValueError(parser.get_error().partition("<backtrace>")[0])


def _idle_child() -> Child[_Verdict] | None:
    while True:
        try:
            child = _idle.get_nowait()
            child.channel.receive()
        except Empty:
            return None
        except ChannelClosed:  # something killed it meanwhile
            child.stop(0)
        else:
            return child


def _verdict_of(channel: Channel[_Verdict]) -> _Verdict:
    deadline = Deadline("a grammar's trial", _PATIENCE_SECONDS)
    while not (verdicts := channel.receive()):
        if deadline.passed:
            raise TimeoutError
        wait([channel], deadline.remaining)
    return verdicts[0]


def _try(constraint: Constraint) -> _Verdict:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process
    try:
        for has_failed in (False, True):
            grammar, stand_in = grammar_of(constraint, has_failed)
            parser = LLMatcher(bytes_as_tokens(), stand_in, log_level=0, limits=LIMITS)
            parser.compute_bitmask()
            if not parser.is_error():
                break
        require_no_error(parser)
        return _Verdict(grammar)
    except BaseException as error:  # a panic in Rust is no Exception
        return _Verdict(problem=str(error).encode(errors="replace").decode() or repr(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(channel: Channel[Constraint]) -> None:
    with contextlib.suppress(ChannelClosed):
        while True:
            wait([channel], None)
            for constraint in channel.receive():
                channel.send(_try(constraint))


if __name__ == "__main__":
    threading.stack_size(COMPILER_STACK_BYTES)
    server = threading.Thread(target=_serve, args=[channel_to_parent(Constraint)])
    server.start()
    server.join()

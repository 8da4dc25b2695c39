"""Trying the sharing of memory in throw-away processes, since a driver may crash or hang on it.

One makes some memory, writes to it and ends. The other maps it only then, as a spare would.
"""

import contextlib
import ctypes
import os
import socket

import msgspec

from inspan.core.deadline import Deadline
from inspan.core.errors import Fault
from inspan.core.ipc.channel import Channel, ChannelClosed
from inspan.core.ipc.process import Child, run_child
from inspan.keeper.drivers import GRAIN, Driver, open_driver

_SECONDS = 60.0
_PIECES = 2  # side by side, as a tensor may lie across two
_FIRST, _SECOND = b"written before it ended", b"and by the one after it"


class _Task(msgspec.Struct, frozen=True, tag=True):
    library: str
    device: int
    line: int
    makes: bool


class _Outcome(msgspec.Struct, frozen=True, tag=True):
    problem: str


class SharingProbe:
    """It runs while the caller does other things."""

    def __init__(self, library: str, device: int) -> None:
        self._children: list[Child[_Outcome | Fault]] = []
        for line, makes in zip(socket.socketpair(), (True, False), strict=True):
            with line:
                child: Child[_Outcome | Fault] = Child(
                    "inspan.keeper.probe", _Outcome | Fault, fds=[line.fileno()]
                )
                child.channel.send(_Task(library, device, line.fileno(), makes))
            self._children.append(child)

    def problem(self) -> str:
        """Empty if the sharing works."""
        deadline = Deadline("the test of it", _SECONDS)
        with contextlib.ExitStack() as cleanup:
            for child in self._children:
                cleanup.callback(child.stop, grace_seconds=0)
            for child in self._children:
                try:
                    outcome = child.channel.take(deadline)
                except TimeoutError as error:
                    return str(error)
                except ChannelClosed:
                    return f"the process that tried it {child.stop(grace_seconds=2)}"
                if problem := outcome.seen if isinstance(outcome, Fault) else outcome.problem:
                    return problem
        return ""


def _try(parent: Channel[_Task]) -> None:
    task, problem = parent.take(), ""
    line = socket.socket(fileno=task.line)
    try:
        (_make if task.makes else _inherit)(open_driver(task.library, task.device), line)
    except (OSError, MemoryError) as error:
        problem = str(error)
    parent.send(_Outcome(problem))
    os._exit(0)  # as a worker that is killed, with nothing put in order


def _make(driver: Driver, line: socket.socket) -> None:
    descriptors = [driver.create(GRAIN) for _ in range(_PIECES)]
    _write(driver, _mapped(driver, descriptors, is_writable=True), _FIRST)
    socket.send_fds(line, [b"."], descriptors)


def _inherit(driver: Driver, line: socket.socket) -> None:
    descriptors = socket.recv_fds(line, 1, _PIECES)[1]
    line.recv(1)  # ends with the maker
    start = _mapped(driver, descriptors, is_writable=False)
    for descriptor in descriptors:
        os.close(descriptor)
    _expect(driver, start, _FIRST)
    for piece in range(_PIECES):
        driver.protect(start + piece * GRAIN, GRAIN, is_writable=True)
    _write(driver, start, _SECOND)
    _expect(driver, start, _SECOND)


def _mapped(driver: Driver, descriptors: list[int], is_writable: bool) -> int:
    if len(descriptors) != _PIECES:
        raise OSError("no memory arrived")
    start = driver.reserve(_PIECES * GRAIN)
    for piece, descriptor in enumerate(descriptors):
        driver.map(start + piece * GRAIN, GRAIN, descriptor)
        driver.protect(start + piece * GRAIN, GRAIN, is_writable)
    return start


def _write(driver: Driver, start: int, text: bytes) -> None:
    buffer = ctypes.create_string_buffer(text, len(text))
    driver.copy(start + GRAIN - 8, ctypes.addressof(buffer), len(text))


def _expect(driver: Driver, start: int, text: bytes) -> None:
    buffer = ctypes.create_string_buffer(len(text))
    driver.copy(ctypes.addressof(buffer), start + GRAIN - 8, len(text))
    if buffer.raw != text:
        raise OSError("shared memory did not hold what was written to it")


if __name__ == "__main__":
    run_child("The test of shared memory", _Task, _try)

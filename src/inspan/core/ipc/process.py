"""Starting Inspan's own child processes, and joining up from the child's side."""

import contextlib
import ctypes
import faulthandler
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NoReturn

import msgspec
import psutil

from inspan.core.deadline import Deadline
from inspan.core.errors import Fault, InspanError, as_fault
from inspan.core.ipc.channel import Channel, ChannelClosed, Incoming, wait

# A fresh interpreter rather than multiprocessing, which would run the user's script again.
_BOOT = (
    "import os, sys; sys.path[:1] = []; import json, runpy; "
    "sys.path[:] = json.loads(os.environ.pop('INSPAN_SYS_PATH')); "
    "runpy.run_module(sys.argv[1], run_name='__main__')"
)
# Two of the endings that `stop` gives.
UNKILLABLE = "cannot be killed"
KILLED = f"was ended by signal 9 ({signal.strsignal(signal.SIGKILL)})"
Activity = Literal["stopped", "asleep", "busy"]
_PR_SET_PDEATHSIG = 1
_STDERR = 2
_STACKS_VARIABLE = "INSPAN_STACKS_FD"
_DUMP_SIGNAL = signal.SIGURG  # ignored by default, so harmless before the handler is set
_DUMP_POLLS = 10
_REAP_SECONDS = 10.0
_OPEN_FILES = 65535


class Process:
    """A process that runs one of our modules, with `connection` as its way to its parent."""

    def __init__(
        self,
        module: str,
        connection: socket.socket,
        env: Mapping[str, str],
        log: int = _STDERR,
        fds: Sequence[int] = (),
    ) -> None:
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        ours_to_it = {
            "INSPAN_SYS_PATH": json.dumps([str(path) for path in sys.path]),
            _STACKS_VARIABLE: str(self._stacks.fileno()),
        }
        with connection:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, module],
                stdin=connection.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=[self._stacks.fileno(), *fds],
                env={**os.environ, **env, **ours_to_it},
                start_new_session=True,  # Ctrl-C is for the front alone, which ends the rest
            )
        self.pid = self._process.pid

    def examine(self) -> str:
        """Its state and Python stack. The dump needs no GIL, but a stopped process gives none."""
        try:
            state = psutil.Process(self.pid).status()
        except psutil.NoSuchProcess:
            return "The process has ended."
        dump = self._stacks.fileno()
        start = end = os.fstat(dump).st_size
        self._process.send_signal(_DUMP_SIGNAL)
        for _ in range(0 if state == psutil.STATUS_STOPPED else _DUMP_POLLS):
            time.sleep(0.1)
            before, end = end, os.fstat(dump).st_size
            if start < before == end:
                break
        stack = os.pread(dump, end - start, start).decode(errors="replace").strip()
        return f"The process is {state}.\n{stack or 'It gave no Python stack.'}"

    def kill(self) -> None:
        self._process.kill()

    def stop(self, grace_seconds: float) -> str:
        """Kill the process if it outlasts the grace, and say how it ended."""
        self._stacks.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._process.kill()
        try:
            status = self._process.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:
            return UNKILLABLE
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


class Child(Process, Generic[Incoming]):
    """A process on this machine, and the channel to it."""

    def __init__(
        self,
        module: str,
        incoming_type: Any,
        env: Mapping[str, str] = {},
        fds: Sequence[int] = (),
        log: int = _STDERR,
    ) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(module, theirs, env, log, fds)
        self.channel: Channel[Incoming] = Channel(ours, incoming_type)

    def ask(self, question: msgspec.Struct, deadline: Deadline) -> Incoming:
        """Raises the child's InspanError, TimeoutError, or ChannelClosed if the child has ended."""
        self.channel.send(question)
        answer = self.channel.take(deadline)
        if isinstance(answer, Fault):
            raise answer.error()
        return answer

    def stop(self, grace_seconds: float) -> str:
        self.channel.close()
        return super().stop(grace_seconds)


def activity(pid: int) -> Activity:
    """Of a process on this machine. Waiting for a core or a disk is being busy, as is ending."""
    try:
        states = {psutil.Process(thread.id).status() for thread in psutil.Process(pid).threads()}
    except psutil.Error:
        return "busy"
    if psutil.STATUS_STOPPED in states:
        return "stopped"
    return "asleep" if states == {psutil.STATUS_SLEEPING} else "busy"


def run_child(
    who: str,
    incoming_type: Any,
    serve: Callable[[Channel[Any]], object],
    explain: Callable[[Exception], Exception] = lambda error: error,
) -> NoReturn:
    """Ends when the parent hangs up. Any other exception is told to the parent as a Fault."""
    die_with_parent()
    parent = channel_to_parent(incoming_type)
    try:
        serve(parent)
    except ChannelClosed:
        pass
    except Exception as raised:
        if not isinstance(error := explain(raised), InspanError):
            traceback.print_exception(error)
        parent.send(Fault.of(as_fault(error, who)))
        deadline = Deadline("the parent to read", 5.0)
        while parent.has_unsent and not deadline.passed:
            wait([parent], deadline.remaining)
        sys.exit(1)
    sys.exit(0)


def channel_to_parent(incoming_type: Any) -> Channel[Any]:
    if stacks := os.environ.pop(_STACKS_VARIABLE, None):
        faulthandler.register(_DUMP_SIGNAL, int(stacks))
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:  # so that compilers and the like do not inherit the socket
        os.dup2(nothing.fileno(), 0)
    return Channel(connection, incoming_type)


def die_with_parent() -> None:
    """Have the kernel kill this process with its parent, even while it is stuck in a driver."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The kernel does nothing about a parent that died while this process was starting.
        way_to_parent = select.poll()
        way_to_parent.register(0, select.POLLRDHUP)
        if way_to_parent.poll(0):
            sys.exit(0)


def allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

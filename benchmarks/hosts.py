"""Ranks on emulated hosts: each has a network namespace and cores of its own, and needs no Ray.

The engine and its workers are the real ones. This module stands in front of each as it starts, to
move it to its host.
"""

import contextlib
import ctypes
import json
import mmap
import os
import runpy
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

from inspan.core.ipc.process import Child, die_with_parent
from inspan.core.protocol.ranks import Rank
from inspan.engine.launcher import Launcher

_PLAN, _ROLE = "INSPAN_BENCH_HOSTS", "INSPAN_BENCH_ROLE"
_NEW_NETWORK = 0x40000000
_ADDRESSES = "10.77.0.1", "10.77.0.2"
_READ_BYTES = 64 << 10


@contextlib.contextmanager
def namespaces() -> Iterator[list[int]]:
    """The pids that hold two of them, joined by a veth pair. Raises OSError if it is refused."""
    holders = [
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: _call("unshare"))
        for _ in _ADDRESSES
    ]
    first, second = pids = [holder.pid for holder in holders]
    try:
        _ip(first, f"link add eth0 type veth peer name eth0 netns {second}")
        for pid, address in zip(pids, _ADDRESSES, strict=True):
            for command in (
                f"addr add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                _ip(pid, command)
        yield pids
    finally:
        for holder in holders:
            holder.communicate()


@contextlib.contextmanager
def on_hosts(
    networks: Sequence[int], cores: Sequence[Sequence[int]], delay: float, relay_core: int
) -> Iterator[memoryview]:
    """For engines that start inside. It gives each rank's count of messages, and of bytes sent.

    `networks` is from `namespaces`, or empty for loopback. `delay` is seconds, each way.
    """
    with open(os.memfd_create("counts"), "r+b") as file:
        file.truncate(16 * len(cores))
        counts = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        plan = {"networks": networks, "cores": cores, "delay": delay, "counts": counts}
        env = {_PLAN: json.dumps(plan | {"relay_core": relay_core}), _ROLE: "engine"}
        target = "inspan.front.replicas.engine_link.Child"
        with patch(target, lambda _, incoming: Child("hosts", incoming, env)):
            yield memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments, _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _enter(pid: int) -> None:
    with open(f"/proc/{pid}/ns/net") as network:
        _call("setns", network.fileno())


def _ip(pid: int, command: str) -> None:
    run = ["ip", *command.split()]
    done = subprocess.run(run, preexec_fn=lambda: _enter(pid), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`ip {command}` failed: {done.stderr.strip()}")


class _HostLauncher(Launcher):
    def __init__(self, settings: Any, plan: dict[str, Any]) -> None:
        super().__init__(settings)
        places = [(a, "eth0") if plan["networks"] else ("127.0.0.1", "lo") for a in _ADDRESSES]
        self.ranks = tuple(
            Rank(host, f"host{host}", *places[host], 0, len(cores))
            for host, cores in enumerate(plan["cores"])
        )

    def start(self, module: str, incoming_type: Any, envs: Mapping[int, Mapping[str, str]]) -> Any:
        return [
            Child("hosts", incoming_type, {**envs.get(host, {}), _ROLE: f"{host} {module}"})
            for host in range(len(self.ranks))
        ]


def _run_engine(plan: dict[str, Any]) -> None:
    with patch("inspan.engine.launcher.open_launcher", lambda s, *_: _HostLauncher(s, plan)):
        runpy.run_module("inspan.engine", run_name="__main__")


def _run_rank(plan: dict[str, Any], host: int, module: str) -> None:
    os.sched_setaffinity(0, plan["cores"][host])
    os.environ["OMP_NUM_THREADS"] = str(len(plan["cores"][host]))  # a core may be a hyperthread
    if plan["networks"]:
        _enter(plan["networks"][host])
    if host and plan["delay"] and module == "inspan.worker":
        _delay_everything(plan)
    from inspan.transport import wire_group

    with open(plan["counts"], "r+b") as file:
        counts, exchange = memoryview(mmap.mmap(file.fileno(), 0)).cast("q"), wire_group.exchange

    def counted(sends: Any, receives: Any) -> None:
        for _, message in sends:
            counts[2 * host] += 1
            counts[2 * host + 1] += len(message)
        exchange(sends, receives)

    wire_group.exchange = counted
    runpy.run_module(module, run_name="__main__")


def _delay_everything(plan: dict[str, Any]) -> None:
    """Its link to the other rank, and its channel to the engine. Not every kernel has netem."""
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {**os.environ, _ROLE: "relay", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.Popen([sys.executable, __file__], stdin=theirs.fileno(), env=env)

    def delayed(connection: socket.socket) -> socket.socket:
        near, far = socket.socketpair()
        with connection, far:
            socket.send_fds(control, [b"."], [connection.fileno(), far.fileno()])
        return near

    with delayed(socket.socket(fileno=os.dup(0))) as channel:
        os.dup2(channel.fileno(), 0)
    from inspan.transport.wires.bootstrap import Bootstrap

    direct = Bootstrap.socket_to
    Bootstrap.socket_to = lambda *given, **named: delayed(direct(*given, **named))


def _run_relay(plan: dict[str, Any]) -> None:
    """Polls on a core of its own, and holds all that passes for the delay."""
    os.sched_setaffinity(0, [plan["relay_core"]])
    die_with_parent()
    control = socket.socket(fileno=0)
    control.setblocking(False)
    ways: list[tuple[socket.socket, socket.socket, deque[tuple[float, bytes]]]] = []
    while True:
        if len(ways) < 4:
            with contextlib.suppress(BlockingIOError):
                one, other = (socket.socket(fileno=fd) for fd in socket.recv_fds(control, 1, 2)[1])
                ways += (one, other, deque()), (other, one, deque())
        for source, target, held in ways:
            try:
                if not (arrived := source.recv(_READ_BYTES, socket.MSG_DONTWAIT)):
                    return
                held.append((time.perf_counter() + plan["delay"], arrived))
            except BlockingIOError:
                pass
            if held and held[0][0] <= time.perf_counter():
                with contextlib.suppress(BlockingIOError):
                    due, message = held[0]
                    rest = message[target.send(message, socket.MSG_DONTWAIT) :]
                    held.popleft()
                    if rest:
                        held.appendleft((due, rest))


if __name__ == "__main__":
    given, (role, *module) = json.loads(os.environ[_PLAN]), os.environ[_ROLE].split()
    if role == "engine":
        _run_engine(given)
    elif role == "relay":
        with contextlib.suppress(ConnectionError):
            _run_relay(given)
    else:
        _run_rank(given, int(role), *module)

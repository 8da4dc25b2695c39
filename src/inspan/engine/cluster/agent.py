"""The Ray actor that starts, watches and kills a replica's processes on one node."""

import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import psutil
import ray

from inspan.core.deadline import Deadline
from inspan.core.ipc.handshake import Invitation, SecretListener
from inspan.core.ipc.process import Process
from inspan.core.settings import Settings
from inspan.diagnosis.machine.host import read_machine
from inspan.engine.cluster import addresses, copies, lifeline, variables
from inspan.engine.devices import require_sound_grant, runtime_defaults

_CALL_SECONDS = 30.0


class Agent:
    """Its methods run on several threads, so a slow one holds up no other."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings = settings
        self._secret = secret
        self._listeners: dict[Invitation, SecretListener] = {}
        self._processes: dict[int, Process] = {}

    def ping(self) -> None:
        """Being answered is all that it is for."""

    def describe_software(self) -> tuple[copies.Description, copies.Description]:
        """Inspan, then the libraries. Other versions of Inspan call this, so it never changes."""
        return copies.describe_inspan(), copies.describe_libraries()

    def adopt_variables(self, steering: Mapping[str, str], is_local: bool) -> list[str]:
        # Ray has changed our own device variables, but not those of the node's daemon.
        users = next(up for up in psutil.Process().parents() if up.name() == "raylet").environ()
        granted = variables.visible_devices(users, os.environ, list(map(str, ray.get_gpu_ids())))
        machine = read_machine(env=users)
        if ray.get_gpu_ids() or not self._settings.cpu_stages:
            require_sound_grant(machine, granted)
        os.environ.update(granted | runtime_defaults(machine.cards, os.environ))
        return variables.adopt(os.environ, steering, is_local)

    def chosen_address(self) -> str | None:
        return addresses.chosen_address(os.environ, ray.util.get_node_ip_address())

    def describe_node(self, towards: str) -> tuple[str, str, int]:
        """Its address, that address's interface, and how many cores it may use."""
        address = self.chosen_address() or addresses.address_towards(towards)
        return address, addresses.own_interfaces()[address], len(os.sched_getaffinity(0))

    def find_model(self, folder: str, is_from_hub: bool) -> tuple[str, copies.Description]:
        own = copies.find_model(self._settings, Path(folder), is_from_hub)
        return str(own), copies.describe_model(self._settings, own)

    def invite(self, address: str) -> list[Invitation]:
        """For a process's channel and its lifeline."""
        listeners = [SecretListener(address, self._secret) for _ in range(2)]
        self._listeners.update({listener.invitation: listener for listener in listeners})
        return [listener.invitation for listener in listeners]

    def start(
        self, invitations: list[Invitation], module: str, env: Mapping[str, str], silence: float
    ) -> int:
        """Returns the pid. The process is killed once the engine has been silent for too long."""
        deadline = Deadline("the engine to call", _CALL_SECONDS)
        listeners = [self._listeners.pop(invitation) for invitation in invitations]
        channel, line = (listener.accept(deadline) for listener in listeners)
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lifeline.tighten(line, silence)
        pid: Future[int] = Future()

        # The kernel kills a worker when the thread that started it ends, so it gets its own.
        def keep() -> None:
            with line:
                try:
                    process = Process(module, channel, env, line.fileno())
                except Exception as error:
                    pid.set_exception(error)
                    return
                self._processes[process.pid] = process
                pid.set_result(process.pid)
                lifeline.wait_for_end(line)
                process.kill()

        threading.Thread(target=keep, daemon=True).start()
        return pid.result(_CALL_SECONDS)

    def examine(self, pid: int) -> str:
        process = self._processes.get(pid)
        return process.examine() if process else "The process has ended."

    def stop(self, pid: int, grace_seconds: float) -> str:
        process = self._processes.pop(pid, None)
        return process.stop(grace_seconds) if process else "has ended"

    def stop_all(self) -> None:
        """For those that the engine could not reach when it stopped the rest."""
        for pid in list(self._processes):
            self.stop(pid, grace_seconds=0)

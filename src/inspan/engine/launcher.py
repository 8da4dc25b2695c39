"""Starting a process for each rank of a replica."""

import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from inspan.core.errors import bad_setting
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import Child
from inspan.core.protocol.ranks import LOOPBACK, NO_GPUS, Rank
from inspan.core.settings import Settings
from inspan.diagnosis.machine.cards import read_amd_cards
from inspan.engine.cluster.attach import attach
from inspan.engine.devices import runtime_defaults

Notify = Callable[[str], None]
Environments = Mapping[int, Mapping[str, str]]  # further variables, for the ranks that have any


class RankProcess(Protocol):
    """A rank's process. Every method returns within seconds, whatever state it is in."""

    channel: Channel[Any]
    pid: int

    def examine(self) -> str:
        """Its state and Python stack, found without its help."""

    def kill(self) -> None: ...

    def stop(self, grace_seconds: float) -> str:
        """Hang up, kill the process if it outlasts the grace, and say how it ended."""


class Launcher:
    ranks: tuple[Rank, ...]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.secret = secrets.token_bytes(32)

    def start(self, module: str, incoming_type: Any, envs: Environments) -> Sequence[RankProcess]:
        raise NotImplementedError

    def model_folders(self, folder: str) -> list[str]:
        """The model's folder as each rank sees it. Raises if the machines' copies differ."""
        return [folder] * len(self.ranks)

    def renew(self) -> None:
        """After a failure, wait a bounded time for lost machines or spares. Ranks may change."""

    def close(self) -> None:
        """Give back whatever is held besides the processes."""


class LocalLauncher(Launcher):
    def __init__(self, settings: Settings, replica: int) -> None:
        super().__init__(settings)
        replicas, cores = max(settings.data_parallel_size, replica + 1), os.sched_getaffinity(0)
        on_gpus = settings.replica_size - settings.cpu_ranks
        gpus = (settings.device_ids or range(on_gpus * replicas))[replica * on_gpus :][:on_gpus]
        threads = max(1, len(cores) // ((settings.cpu_ranks or on_gpus) * replicas))
        devices = [*[None] * settings.cpu_ranks, *gpus]
        self.ranks = tuple(Rank(0, socket.gethostname(), *LOOPBACK, at, threads) for at in devices)

    def start(self, module: str, incoming_type: Any, envs: Environments) -> Sequence[RankProcess]:
        defaults = runtime_defaults(read_amd_cards(), os.environ)
        return [
            Child(module, incoming_type, environment_of(rank, {**defaults, **envs.get(at, {})}))
            for at, rank in enumerate(self.ranks)
        ]


def environment_of(rank: Rank, env: Mapping[str, str]) -> Mapping[str, str]:
    return {**env, **NO_GPUS} if rank.device is None else env


def open_launcher(settings: Settings, replica: int, notify: Notify) -> Launcher:
    if settings.distributed_executor_backend != "ray":
        return LocalLauncher(settings, replica)
    if settings.device_ids is not None:
        raise bad_setting(
            "--device-ids cannot be used with Ray, which hands out each machine's GPUs itself.",
            "Set CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES on each machine before `ray start`.",
        )
    attach()
    from inspan.engine.cluster.launcher import RayLauncher  # imports Ray, which is optional

    return RayLauncher(settings, replica, notify)

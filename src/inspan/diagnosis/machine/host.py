"""Everything about a machine that can be read without running GPU code."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from inspan.core.version import __version__
from inspan.diagnosis.machine import sysfs
from inspan.diagnosis.machine.cards import Card, read_cards
from inspan.diagnosis.machine.network import RdmaPort, read_interfaces, read_rdma_ports
from inspan.diagnosis.secrets import shown_value

_VARIABLES = re.compile(
    r"(NCCL|RCCL|GLOO|HSA|HIP|ROCR|ROCM|AMD|CUDA|PYTORCH|TORCH|TRITON|VLLM|INSPAN|RAY)_\w+"
    r"|HF_(HOME|HUB_OFFLINE|ENDPOINT|TOKEN)|LD_(LIBRARY_PATH|PRELOAD)|GPU_MAX_HW_QUEUES"
)
_PACKAGES = ("ray", "vllm", "sglang")
_CAP_IPC_LOCK = 1 << 14


class Machine(msgspec.Struct, frozen=True):
    cards: list[Card]
    variables: dict[str, str]  # those that steer GPUs and collectives, less any secrets
    versions: dict[str, str]
    shm_free: int | None
    memlock: int | None  # None if there is no limit
    interfaces: list[str]
    rdma_ports: list[RdmaPort]
    has_rdma_files: bool


def read_machine(root: Path = Path("/"), env: Mapping[str, str] = os.environ) -> Machine:
    """`root` is the folder that holds sys, proc and dev."""
    steering = sorted(name for name in env if _VARIABLES.fullmatch(name))
    return Machine(
        cards=read_cards(root, env),
        variables={name: shown_value(name, env[name]) for name in steering},
        versions=_versions(root, env),
        shm_free=_free_bytes(root / "dev/shm"),
        memlock=_memlock(root),
        interfaces=read_interfaces(root),
        rdma_ports=read_rdma_ports(root),
        has_rdma_files=bool(sysfs.children(root / "dev/infiniband")),
    )


def _versions(root: Path, env: Mapping[str, str]) -> dict[str, str]:
    nvidia = re.search(r"\s(\d+\.[\d.]+)\s", sysfs.text(root / "proc/driver/nvidia/version"))
    amdgpu = root / "sys/module/amdgpu"
    rocm = root / env.get("ROCM_PATH", "/opt/rocm").lstrip("/")
    versions = {
        "inspan": __version__,
        "python": platform.python_version(),
        "linux": sysfs.text(root / "proc/sys/kernel/osrelease"),
        "nvidia driver": nvidia[1] if nvidia else "",
        "amdgpu": sysfs.text(amdgpu / "version") or ("in-tree" if os.path.isdir(amdgpu) else ""),
        "rocm": sysfs.text(rocm / ".info/version"),
        **{name: _installed(name) for name in _PACKAGES},
    }
    return {name: version for name, version in versions.items() if version}


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _free_bytes(folder: Path) -> int | None:
    try:
        usage = os.statvfs(folder)
    except OSError:
        return None
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else None


def _memlock(root: Path) -> int | None:
    limit = re.search(r"Max locked memory\s+(\d+)", sysfs.text(root / "proc/self/limits"))
    allowed = re.search(r"CapEff:\s+(\w+)", sysfs.text(root / "proc/self/status"))
    is_exempt = allowed and int(allowed[1], 16) & _CAP_IPC_LOCK
    return int(limit[1]) if limit and not is_exempt else None

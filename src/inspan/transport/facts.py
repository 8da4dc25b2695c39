"""What a process finds about its devices and libraries."""

import os
import platform
import resource
from pathlib import Path

import torch

from inspan.core.seats import DeviceFacts
from inspan.kernels.toolchain import HAS_TRITON, triton
from inspan.transport.nccl import library_version
from inspan.transport.wires import rdma_port

_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "HSA_")
_NAMES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "VLLM_HOST_IP")


def device_facts() -> DeviceFacts:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    versions = {"torch": str(torch.__version__)}
    if count:
        versions["runtime"] = str(torch.version.hip or torch.version.cuda)
        versions["collectives"] = library_version()
        if HAS_TRITON:
            versions["triton"] = triton.__version__
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIXES) or name in _NAMES
    }
    gpus = tuple(_describe(index) for index in range(count))
    return DeviceFacts(gpus, torch.version.hip is not None, versions, variables, _system())


def _system() -> dict[str, str]:
    drivers = [Path("/sys/module", name, "version") for name in ("amdgpu", "nvidia")]
    return {
        "kernel": platform.release(),
        "driver": " ".join(path.read_text().strip() for path in drivers if path.exists()),
        "rdma": " ".join(sorted(device.name for device in rdma_port.DEVICES.glob("*"))),
        "memlock": str(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]),
    }


def _describe(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return f"{card.name} ({card.gcnArchName.partition(':')[0]})"
    return f"{card.name} (sm_{card.major}{card.minor})"

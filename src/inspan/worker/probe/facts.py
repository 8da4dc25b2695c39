"""What this process's torch is, and which GPUs it finds. Any version of it will do."""

import contextlib
import importlib
import os
import platform
import resource
from pathlib import Path

import torch

from inspan.core.protocol.ranks import DeviceFacts
from inspan.diagnosis import targets
from inspan.diagnosis.machine import sysfs
from inspan.diagnosis.probe_messages import Gpu, TorchFacts

_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "HSA_")
_NAMES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "VLLM_HOST_IP")


def torch_facts() -> TorchFacts:
    hip, cuda = torch.version.hip, torch.version.cuda
    versions = {"torch": str(torch.__version__)}
    if not (hip or cuda):
        return TorchFacts(versions, vendor=None, loaded=_loaded())
    versions["hip" if hip else "cuda"] = str(hip or cuda)
    with contextlib.suppress(Exception):  # a build may have no collectives
        versions["rccl" if hip else "nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    with contextlib.suppress(Exception):  # its package has had several names
        versions["triton"] = importlib.import_module("triton").__version__
    gpus: tuple[Gpu, ...] = ()
    complaint = "It finds no device."
    try:
        torch.cuda.init()  # says why there is no GPU, which `is_available` does not
        gpus = tuple(map(_gpu, range(torch.cuda.device_count())))
    except Exception as error:
        complaint = str(error)
    vendor = "AMD" if hip else "NVIDIA"
    return TorchFacts(versions, vendor, gpus, "" if gpus else complaint, _loaded())


def device_facts() -> DeviceFacts:
    """What the ladder's verdicts depend on. They are stored under a digest of it."""
    from inspan.transport.nccl import library_version  # which needs a recent torch

    found = torch_facts()
    versions = {"torch": found.versions["torch"]}
    if found.gpus:
        versions["runtime"] = str(torch.version.hip or torch.version.cuda)
        versions["collectives"] = library_version()
        versions |= {name: text for name, text in found.versions.items() if name == "triton"}
    steering = sorted(name for name in os.environ if name.startswith(_PREFIXES) or name in _NAMES)
    drivers = (sysfs.text(Path("/sys/module", name, "version")) for name in ("amdgpu", "nvidia"))
    system = {
        "kernel": platform.release(),
        "driver": " ".join(filter(None, drivers)),
        "rdma": " ".join(sorted(device.name for device in Path("/sys/class/infiniband").glob("*"))),
        "memlock": str(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]),
    }
    gpus = tuple(f"{gpu.name} ({gpu.target})" for gpu in found.gpus)
    variables = {name: os.environ[name] for name in steering}
    return DeviceFacts(gpus, found.vendor == "AMD", versions, variables, system)


def _gpu(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    is_amd = torch.version.hip
    target = card.gcnArchName.partition(":")[0] if is_amd else f"sm_{card.major}{card.minor}"
    is_integrated = bool(card.is_integrated) or targets.is_integrated(target)
    return Gpu(card.name, target, card.total_memory, is_integrated)


def _loaded() -> tuple[str, ...]:
    maps = sysfs.text(Path("/proc/self/maps")).splitlines()
    return tuple(
        sorted({line[line.index("/") :] for line in maps if "/" in line and ".so" in line})
    )

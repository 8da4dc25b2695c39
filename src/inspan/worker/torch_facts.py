"""What this process's torch is, and which GPUs it finds. Any version of it will do."""

import contextlib
import importlib

import torch

from inspan.diagnosis.probe_messages import Gpu, TorchFacts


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


def _gpu(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Gpu(card.name, card.gcnArchName.partition(":")[0], card.total_memory)
    return Gpu(card.name, f"sm_{card.major}{card.minor}", card.total_memory)


def _loaded() -> tuple[str, ...]:
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            paths = {line[line.index("/") :].rstrip() for line in maps if "/" in line}
    except OSError:
        return ()
    return tuple(sorted(path for path in paths if ".so" in path))

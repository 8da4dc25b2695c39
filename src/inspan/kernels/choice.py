"""Which kernels and number formats suit this machine."""

from collections.abc import Callable
from pathlib import Path

import torch

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.kernels import tiles
from inspan.kernels.cpu.compiler import BuildError
from inspan.kernels.cpu.cores import usable_cores
from inspan.kernels.cpu.suite import c_kernels
from inspan.kernels.linear.blas import prefer_the_faster_library
from inspan.kernels.suite import REFERENCE, TRITON, Kernels
from inspan.kernels.toolchain import HAS_TRITON, hash_triton_meanwhile, target, triton
from inspan.kernels.triton_trial import why_triton_is_unusable


def choose_kernels(
    device: torch.device, notify: Callable[[str], None], sharers: int = 1, may_round: bool = False
) -> Kernels:
    """`sharers` is how many ranks run on the device. `may_round` is for the C product's inputs."""
    if device.type == "cpu":
        return _cpu_kernels(max(1, usable_cores() // sharers), may_round, notify)
    if not HAS_TRITON:
        notify("Triton cannot be imported, so slow PyTorch kernels serve. Reinstall PyTorch.")
        return REFERENCE
    hash_triton_meanwhile()
    if reason := why_triton_is_unusable():
        fix = CATALOGUE[Cause.TRITON_UNUSABLE].fix
        notify(f"Warning: [triton-unusable] {reason}, so slow PyTorch kernels serve. {fix}")
        return REFERENCE
    tiles.load(tiles_file(), notify)
    if target().rdna:
        prefer_the_faster_library(torch.bfloat16, notify)
    return TRITON


def tiles_file() -> Path:
    """Users have files under these names, so the text is fixed whatever `Target` gains."""
    facts = "hopper", "overlaps_launches", "lanes", "rdna", "processors", "fp8"
    card = ", ".join(f"{fact}={getattr(target(), fact)}" for fact in facts)
    return tiles.file_for(f"{torch.cuda.get_device_name()} Target({card}) {triton.__version__}")


def _cpu_kernels(cores: int, may_round: bool, notify: Callable[[str], None]) -> Kernels:
    """Also shares out the cores, so call it once in a process."""
    try:
        kernels = c_kernels(cores, may_round)
    except BuildError as error:
        notify(
            f"Slow PyTorch kernels serve, as {error}. "
            "Install gcc or clang (apt install gcc), or set CC to a working C compiler."
        )
        torch.set_num_threads(cores)
        return REFERENCE
    torch.set_num_threads(1)  # its idle threads would spin on the cores that ours need
    return kernels


def has_fast_bfloat16() -> bool:
    return bool(torch.version.hip) or torch.cuda.get_device_capability() >= (8, 0)

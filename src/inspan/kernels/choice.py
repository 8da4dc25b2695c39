"""Which kernels and number formats suit this machine."""

from collections.abc import Callable

import torch

from inspan.kernels.suite import REFERENCE, TRITON, Kernels
from inspan.kernels.toolchain import HAS_TRITON


def choose_kernels(device: torch.device, notify: Callable[[str], None]) -> Kernels:
    if device.type == "cpu":
        return REFERENCE
    if not HAS_TRITON:
        notify("Triton cannot be imported, so slow PyTorch kernels serve. Reinstall PyTorch.")
        return REFERENCE
    return TRITON


def has_fast_bfloat16() -> bool:
    return bool(torch.version.hip) or torch.cuda.get_device_capability() >= (8, 0)

"""Which PyTorch a machine should get. Runs before anything is installed: standard library only."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

OLDEST_TORCH = (2, 9)
TORCH_WITHOUT_GPU = "torch==2.13.0"  # the release that the tests are run with
TORCH_FOR_NVIDIA = "torch>=2.9"

_AMD_PCI_VENDOR = "0x1002"
_GPU_PCI_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators such as the MI300X
_GET_ROCM_BUILD = (
    "Install the ROCm build with the command that https://pytorch.org/get-started/locally/ gives "
    "for ROCm, or work in AMD's rocm/pytorch container. Then run make again: it keeps that build."
)


class SetupError(Exception):
    def __init__(self, seen: str, fix: str) -> None:
        super().__init__(f"{seen}\nFix: {fix}")


@dataclass(frozen=True)
class InstalledTorch:
    version: str
    build: str  # "cuda", "rocm" or "cpu"
    folder: str


def gpu_vendor(root: Path = Path("/")) -> str | None:
    """NVIDIA comes first, since the AMD GPU beside a working one is mostly a Ryzen's own."""
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/nvidia-smi").exists():
        return "nvidia"
    rocm_under_wsl = (root / "dev/dxg").exists() and (root / "opt/rocm").exists()
    # The bus shows a card even when its driver is not loaded yet.
    on_the_bus = any(map(_is_amd_gpu, root.glob("sys/bus/pci/devices/*")))
    return "amd" if (root / "dev/kfd").exists() or rocm_under_wsl or on_the_bus else None


def torch_to_install(installed: InstalledTorch | None, vendor: str | None) -> str | None:
    """A requirement for pip, or None to keep what is there."""
    if installed is None:
        if vendor == "amd":
            raise SetupError(
                "This machine has an AMD GPU and no PyTorch, and pip's default build is for CUDA.",
                _GET_ROCM_BUILD,
            )
        return TORCH_FOR_NVIDIA if vendor == "nvidia" else TORCH_WITHOUT_GPU
    found = f"PyTorch {installed.version} in {installed.folder}"
    if vendor == "amd" and installed.build == "cuda":
        raise SetupError(
            f"This machine has an AMD GPU, but {found} is a CUDA build.",
            f"Uninstall it. {_GET_ROCM_BUILD}",
        )
    if tuple(map(int, re.findall(r"\d+", installed.version)[:2])) < OLDEST_TORCH:
        raise SetupError(
            f"{found} is older than {'.'.join(map(str, OLDEST_TORCH))}.",
            "Upgrade it, or choose another Python with `make PYTHON=...`.",
        )
    return None


def _is_amd_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor == _AMD_PCI_VENDOR and kind.startswith(_GPU_PCI_CLASSES)

"""Finding the GPU libraries that a server would load, and the targets in each."""

import importlib.util
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from inspan.diagnosis.machine import sysfs
from inspan.diagnosis.machine.bundles import UnreadableLibrary, read_targets

_SHARED = {
    "torch": r"libtorch_(hip|cuda)\.so",
    "RCCL": r"librccl\.so[.\d]*",
    "NCCL": r"libnccl\.so[.\d]*",
    "rocBLAS": r"librocblas\.so[.\d]*",
}
_VLLM_EXTENSIONS = r"_(moe_|rocm_)?C\..*so"


class Library(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    path: str
    targets: list[str]
    unreadable: str | None = None  # why the targets are unknown


def find_libraries(loaded: Sequence[str], env: Mapping[str, str]) -> list[Library]:
    """What torch really loaded counts. Without a working torch, the usual folders are searched."""
    files = [Path(path) for path in loaded] or _files_in(_usual_folders(env))
    libraries = []
    for name, pattern in _SHARED.items():
        if file := next((file for file in files if re.fullmatch(pattern, file.name)), None):
            libraries.append(read_library(file, name))
    extensions = [f for f in _files_in(_package("vllm")) if re.fullmatch(_VLLM_EXTENSIONS, f.name)]
    return libraries + [read_library(file, "vLLM") for file in extensions]


def read_library(file: Path, name: str | None = None) -> Library:
    path = Path(os.path.realpath(file))  # a ROCm library's real name holds its release
    name = name or next(
        (n for n, its in _SHARED.items() if re.fullmatch(its, path.name)), path.name
    )
    try:
        targets = read_targets(path)
    except UnreadableLibrary as reason:
        return Library(name, str(path), [], str(reason))
    if name == "rocBLAS" and (products := _tensile_targets(path.parent / "rocblas/library")):
        targets = [target for target in targets if target in products or "generic" in target]
    return Library(name, str(path), targets)


def _tensile_targets(folder: Path) -> set[str]:
    """rocBLAS keeps its matrix products beside it, in files named for their targets."""
    names = " ".join(file.name for file in sysfs.children(folder))
    return set(re.findall(r"gfx[0-9a-f]{3,4}", names))


def _usual_folders(env: Mapping[str, str]) -> list[Path]:
    torch = _package("torch")
    wheels = [
        folder
        for package in torch
        for pattern in ("_rocm_sdk_libraries*/lib", "nvidia/nccl/lib")
        for folder in sorted(package.parent.glob(pattern))
    ]
    search_path = [Path(folder) for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    rocm = Path(env.get("ROCM_PATH", "/opt/rocm")) / "lib"
    return [*(package / "lib" for package in torch), *wheels, *search_path, rocm]


def _package(name: str) -> list[Path]:
    """Its folder, found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _files_in(folders: Iterable[Path]) -> list[Path]:
    return [file for folder in folders for file in sysfs.children(folder)]

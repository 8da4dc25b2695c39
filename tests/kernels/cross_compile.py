"""Compile every Triton kernel for a card that is not here, and print what each one takes.

    python -m tests.kernels.cross_compile gfx1151

The kernels are reached through their Python wrappers, so the real tile tables are used.
"""

import argparse
import importlib
import json
import pkgutil
import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import inspan.kernels
import inspan.transport
from tests.kernels import compile_cases

TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
    "gfx1201": GPUTarget("hip", "gfx1201", 32),
    "sm_90": GPUTarget("cuda", 90, 32),
}


class Usage(NamedTuple):
    kernel: str
    case: str
    shared_bytes: int
    registers: int
    spilled_bytes: int  # by each thread

    def __str__(self):
        return (
            f"{self.kernel:20}{self.case:28}{self.shared_bytes:7} B shared"
            f"{self.registers:5} registers{self.spilled_bytes:6} B spilled"
        )


@dataclass
class AbsentDriver:
    """As much of a Triton driver as compiling needs."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    @property
    def utils(self):
        return self

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132}

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


AREAS = [module.name for module in pkgutil.iter_modules(compile_cases.__path__)]


def launched_kernels():
    """The names of the package's @jit functions that no other one calls."""
    modules = [
        *pkgutil.walk_packages(inspan.kernels.__path__, "inspan.kernels."),
        *pkgutil.iter_modules(inspan.transport.__path__, "inspan.transport."),
    ]
    functions = {
        value.fn
        for module in modules
        if not module.ispkg
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.KernelInterface)
    }
    # By module as well as name: a private helper may share its name with another file's kernel.
    mentions = {(one.__module__, name) for one in functions for name in one.__code__.co_names}
    public = {name for _, name in mentions if not name.startswith("_")}
    launched = {one.__name__ for one in functions if (one.__module__, one.__name__) not in mentions}
    only_compiled = {"_square"}  # the trial of Triton itself
    return launched - public - only_compiled


def registers_and_spills(compiled):
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            text = subprocess.check_output(command, text=True, timeout=60)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, text)[1]) for pattern in patterns]


def compile_all(target, areas, every_variant=True):
    """Takes over Triton for good, so it needs a process of its own."""
    triton.runtime.driver.set_active(AbsentDriver(target))
    run, compiled, seen = JITFunction.run, [], set()

    def compile_only(kernel, *args, warmup, **options):
        if every_variant or kernel.fn not in seen or "fp8" in case:
            compiled.append(run(kernel, *args, warmup=True, **options))
        seen.add(kernel.fn)

    JITFunction.run = compile_only
    modules = [importlib.import_module(f"{compile_cases.__name__}.{area}") for area in areas]
    for case, launch in (item for module in modules for item in module.CASES.items()):
        launch()
        for kernel in compiled:
            yield Usage(kernel.name, case, kernel.metadata.shared, *registers_and_spills(kernel))
        compiled.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--only", choices=AREAS, help="one file of compile_cases")
    parser.add_argument(
        "--brief", action="store_true", help="one variant of each kernel, and the cases named fp8"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON list a line")
    arguments = parser.parse_args()
    areas = [arguments.only] if arguments.only else AREAS
    for usage in compile_all(TARGETS[arguments.target], areas, not arguments.brief):
        print(json.dumps(usage) if arguments.json else usage, flush=True)

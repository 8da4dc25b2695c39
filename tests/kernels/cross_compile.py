"""Compile every Triton kernel for cards that are not here, and check what each one takes.

    python -m tests.kernels.cross_compile gfx1151 --only attention

The kernels are reached through their Python wrappers, so the real tile tables are used.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

import inspan.kernels
import inspan.transport
from inspan.kernels.attention.prefill_attention import GLUON_RELEASES
from tests.kernels import compile_cases

TARGETS = {
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1201": GPUTarget("hip", "gfx1201", 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}
WITH_OWN_TILES = ["gfx1151", "sm_90", "gfx942"]  # RDNA, Hopper and CDNA
WITHOUT_FP8_UNITS = ["gfx90a", "gfx1100", "gfx1151"]
# What marks a load, and a store, that goes past the caches.
UNCACHED = {
    "gfx90a": ("glc", ""),  # Triton marks no store there
    "gfx942": ("sc0 sc1", "sc0 sc1"),
    "gfx1100": ("glc dlc", "dlc"),
    "gfx1151": ("glc dlc", "dlc"),
    "gfx1201": ("SCOPE_SYS", "SCOPE_SYS"),
}
SHARED_BYTES = {"hip": 64 * 1024, "cuda": 227 * 1024}
MATVEC_SHARED_BYTES = 512  # for its sums. A tile of weights takes thousands.
RDNA_INSTRUCTIONS = 5.5  # for a weight of Q4_K, which takes 11.7 if Triton rounds it to bfloat16
TARGET_SECONDS = 1200
IS_OLD = triton.__version__.startswith("3.5.")  # and spills with heads of 256, whatever the tile
HAS_GLUON = triton.__version__.startswith(GLUON_RELEASES)


class Usage(NamedTuple):
    kernel: str
    case: str
    shared_bytes: int
    registers: int | None = None  # unknown, where compiling stopped early
    spilled_bytes: int | None = None  # by each thread

    def __str__(self):
        text = f"{self.kernel:20}{self.case:32}{self.shared_bytes:7} B shared"
        if self.registers is None:
            return text
        return f"{text}{self.registers:5} registers{self.spilled_bytes:6} B spilled"


class Lowered(Exception):
    """Triton's own passes have run, and settled the shared memory. LLVM takes as long again."""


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


def assert_bypasses_caches(assembly, name):
    """Or the board's words would stay in the card, and its polls would never see another's.

    Some versions of Triton drop the modifiers from loads and stores that become buffer operations.
    """
    load, store = UNCACHED[name]
    polls, posts = (
        re.findall(rf"^\s*(?:global|buffer|flat)_{kind}_(?:b64|dwordx2) .*", assembly, re.M)
        for kind in ("load", "store")
    )
    assert polls and all(load in line for line in polls), polls
    assert posts and all(store in line for line in posts), posts


def assert_unpacks_briefly(compiled):
    if "ptx" in compiled.asm:  # a weight that is not where the matrix units expect it is shuffled
        loop = compiled.asm["ptx"].partition("lop3")[2].rpartition("mma.sync")[0]
        assert "mma.sync" in loop and "shfl.sync" not in loop
    elif compiled.metadata.warp_size == 32:
        turns = re.findall(
            r"^(\.LBB\w+):(.*?)^\s+s_cbranch\w+ \1\b", compiled.asm["amdgcn"], re.M | re.S
        )
        count = max(len(re.findall(r"^\s+v_(?!wmma)", body, re.M)) for _, body in turns)
        assert 64 < count <= 64 * RDNA_INSTRUCTIONS, count  # a thread unpacks 64 weights a turn


def compile_all(name, areas, depth):
    """Triton and the tile tables remember the card, so each needs a process of its own.

    `quick` only lowers, but for the cases whose machine code is read, and leaves out what a card
    with tiles of its own shows. `parse` finds only what Triton's front end refuses.
    """
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[name]))
    run, to_module, usages, seen = JITFunction.run, llvm.to_module, [], Counter()

    def stop(module, context):
        raise Lowered(module.get_int_attr("ttg.shared"))

    def parse_and_stop(*arguments, parse=ASTSource.make_ir):
        parse(*arguments)
        raise Lowered(0)

    def compile_only(kernel, *args, warmup, **options):
        try:
            if (compiled := run(kernel, *args, warmup=True, **options)) is None:
                return
            takes = compiled.metadata.shared, *registers_and_spills(compiled)
            if kernel.__name__ == "_exchange" and "amdgcn" in compiled.asm:
                assert_bypasses_caches(compiled.asm["amdgcn"], name)
            if "the loop" in case and kernel.__name__ == "_few_token_product":
                assert_unpacks_briefly(compiled)
        except Lowered as lowered:
            takes = lowered.args
        usages.append(Usage(kernel.__name__, case, *takes))

    def is_seen(key, fn, **_):
        seen[fn.jit_function.fn, key] += 1
        return seen[fn.jit_function.fn, key] > 1

    triton.knobs.runtime.jit_cache_hook = is_seen  # or what was only lowered is lowered again
    JITFunction.run = compile_only
    if depth == "parse":
        ASTSource.make_ir = parse_and_stop
    modules = [importlib.import_module(f"{compile_cases.__name__}.{area}") for area in areas]
    for case, launch in (item for module in modules for item in module.CASES.items()):
        is_whole = depth == "whole" or "all-reduce" in case
        is_whole |= "the loop" in case and name in ("gfx1151", "sm_90")
        llvm.to_module = to_module if is_whole else stop
        triton.knobs.compilation.store_binary_only = not is_whole  # nothing reads the others' IR
        if is_whole or name in WITH_OWN_TILES or (name == "gfx1201" and "fp8" in case):
            launch()
    return usages


def faults_of(name, usages, is_complete):
    target = TARGETS[name]
    for usage in usages:
        is_lean = usage.kernel == "_matvec" and "shared scales" not in usage.case
        most = MATVEC_SHARED_BYTES if is_lean else SHARED_BYTES[target.backend]
        if usage.shared_bytes > most:
            yield f"over {most} B shared: {usage}"
        is_16_bit = not re.search("float32|fp8", usage.case)
        if usage.spilled_bytes and is_16_bit and target.backend == "hip" and not IS_OLD:
            yield f"spills: {usage}"
    if is_complete:
        unused = {"_round_to_fp8"} if name in WITHOUT_FP8_UNITS else set()
        unused |= {"_gated_product"} if name != "sm_90" else set()
        unused |= {"_attend_in_groups"} if name != "sm_90" or not HAS_GLUON else set()
        for kernel in {usage.kernel for usage in usages} ^ (launched_kernels() - unused):
            yield f"the cases and the package disagree about {kernel}"


def report(name, areas, depth):
    gc.freeze()  # or each collection would walk all of torch
    try:
        usages = compile_all(name, areas, depth)
    except Exception:  # as text, since not all of Triton's errors can leave their process
        return "", [f"{name}: {traceback.format_exc()}"]
    is_complete = areas == AREAS and (name in WITH_OWN_TILES or depth == "whole")
    faults = [f"{name}: {fault}" for fault in faults_of(name, usages, is_complete)]
    return "\n".join([f"{name}, Triton {triton.__version__}", *map(str, usages), ""]), faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--only", choices=AREAS, help="one file of compile_cases")
    parser.add_argument("--depth", choices=["whole", "quick", "parse"], default="whole")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    areas, faults = [arguments.only] if arguments.only else AREAS, []
    check = partial(report, areas=areas, depth=arguments.depth)
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        results = pool.imap(check, arguments.targets)
        for _ in arguments.targets:
            text, found = results.next(TARGET_SECONDS)  # the pool would wait for one that aborted
            print(text, flush=True)
            faults += found
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

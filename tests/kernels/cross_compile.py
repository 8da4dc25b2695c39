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

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import inspan.kernels
import inspan.transport
from inspan.kernels.embed import Extras
from inspan.kernels.expert_routing import Routing
from inspan.kernels.experts import Experts
from inspan.kernels.norm import Norm
from inspan.kernels.paged_cache import AttentionLayout, LayerCache, Rows
from inspan.kernels.rope import Rope
from inspan.kernels.sample import Draws
from inspan.kernels.suite import TRITON
from inspan.transport import board_kernel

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


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def launch_attention(head_size, dtype, qk_norm=False, window=0):
    cache = LayerCache(*torch.empty(2, 4, 8, 16, head_size, dtype=dtype))
    norm = Norm(torch.empty(head_size, dtype=dtype), 1e-6, window > 0) if qk_norm else None
    rope = Rope(torch.empty(4, head_size), norm, norm, torch.empty(4) if window else None)
    qkv = torch.empty(4, (32 + 2 * 8) * head_size, dtype=dtype)
    queries = TRITON.rope_and_cache(qkv, ints(4), ints(4), rope, cache)
    rows = Rows(*np.zeros((3, 0), np.int32))
    layout = AttentionLayout(rows, ints(4, 512), ints(4, 5), ints(2, 3), ints(4, 4), window)
    TRITON.attention(queries, cache, layout)


def launch_llama_8b():
    hidden, width, vocab = 4096, 14336, 128256
    norm, token, tokens = Norm(halves(hidden), 1e-5), halves(1, hidden), halves(4, hidden)
    TRITON.embed(ints(4), ints(4), halves(vocab, hidden), torch.bfloat16)
    TRITON.add_norm(tokens, tokens, norm)
    TRITON.fused_product(token, halves(6144, hidden), halves(6144), norm)
    TRITON.fused_product(token, halves(2 * width, hidden), None, norm, gated=True)
    TRITON.fused_product(halves(1, width), halves(hidden, width), None, add_to=token)
    for count in (4, 128, 256):
        TRITON.product(halves(count, hidden), halves(2 * width, hidden), None, gated=True)
        TRITON.product(halves(count, width), halves(hidden, width), halves(hidden), in_parts=True)
    launch_attention(128, torch.bfloat16)
    logits = torch.empty(4, vocab)
    TRITON.apply_penalties(logits, ints(4), ints(4), torch.empty(4, 3), ints(4, vocab))
    TRITON.apply_masks(logits, ints(4), ints(4), ints(4, -(-vocab // 32)))
    TRITON.sample(logits, Draws(ints(4), ints(4, 2), ints(4), torch.empty(4, 3)), ints(4))


def launch_gemma_4b():
    hidden, width = 2560, 10240
    norm = Norm(halves(hidden), 1e-6, plus_one=True)
    gate_up, tokens = halves(2 * width, hidden), halves(4, hidden)
    TRITON.norm_and_add(tokens, tokens, norm)
    TRITON.fused_product(tokens[:1], gate_up, None, norm, gated=True, activation="gelu_tanh")
    TRITON.product(tokens, gate_up, None, gated=True, activation="gelu_tanh")
    launch_attention(256, torch.bfloat16, qk_norm=True, window=1024)


def launch_opt():
    hidden, width = 768, 3072
    norm, up = Norm(halves(hidden), 1e-5, bias=halves(hidden)), halves(width, hidden)
    extras = Extras(2.0, halves(2048, hidden), ints(4))
    TRITON.embed(ints(4), ints(4), halves(50272, hidden), torch.bfloat16, 0, extras)
    TRITON.fused_product(halves(1, hidden), up, halves(width), norm, activation="relu")
    TRITON.product(halves(256, hidden), up, halves(width), activation="relu")


def launch_all_reduce():
    board = torch.empty(2, 2, 16, dtype=torch.int64)
    board_kernel.exchange(halves(4096), None, board, ints(4), 0)


def launch_experts():
    layer = Experts(halves(128, 1536, 2048), halves(128, 2048, 768), Routing(8, True, 0, 128))
    for tokens in (4, 512, 8192):
        TRITON.mix_experts(halves(tokens, 2048), halves(tokens, 128), layer, ints(tokens), None)


# The widest head in each line of the tile tables takes the most shared memory.
CASES = {
    "any all-reduce": launch_all_reduce,
    "Llama 8B, bfloat16": launch_llama_8b,
    "Qwen3 30B experts": launch_experts,
    "Gemma 4B, bfloat16": launch_gemma_4b,
    "OPT, bfloat16": launch_opt,
    "head 256, bfloat16": lambda: launch_attention(256, torch.bfloat16, qk_norm=True),
    "head 128, float32": lambda: launch_attention(128, torch.float32),
    "head 256, float32": lambda: launch_attention(256, torch.float32),
}


def launched_kernels():
    """The names of the package's @jit functions that no other one calls."""
    modules = [
        *pkgutil.iter_modules(inspan.kernels.__path__, "inspan.kernels."),
        *pkgutil.iter_modules(inspan.transport.__path__, "inspan.transport."),
    ]
    functions = {
        value.fn
        for module in modules
        if not module.ispkg
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.KernelInterface)
    }
    called = {name for function in functions for name in function.__code__.co_names}
    only_compiled = {"_square"}  # the trial of Triton itself
    return {function.__name__ for function in functions} - called - only_compiled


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


def compile_all(target):
    """Takes over Triton for good, so it needs a process of its own."""
    triton.runtime.driver.set_active(AbsentDriver(target))
    run, compiled = JITFunction.run, []

    def compile_only(kernel, *args, warmup, **options):
        compiled.append(run(kernel, *args, warmup=True, **options))

    JITFunction.run = compile_only
    for case, launch in CASES.items():
        launch()
        for kernel in compiled:
            yield Usage(kernel.name, case, kernel.metadata.shared, *registers_and_spills(kernel))
        compiled.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--json", action="store_true", help="print one JSON list a line")
    arguments = parser.parse_args()
    for usage in compile_all(TARGETS[arguments.target]):
        print(json.dumps(usage) if arguments.json else usage, flush=True)

"""Triton, where there is one: importing it, describing its target, and launching kernels."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ImportError:  # CPU builds of torch have none, and still need each file's reference
    triton = tl = None

__all__ = ["HAS_TRITON", "Target", "ceil_div", "jit", "launch", "padded", "target", "tl", "triton"]

HAS_TRITON = triton is not None
_pending: ContextVar[dict[object, Any] | None] = ContextVar("kernels being compiled", default=None)


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Naming the integers that vary between calls spares a compile for each kind."""

    def decorate(function: Callable[..., Any]) -> Any:
        return triton.jit(function, do_not_specialize=varying) if HAS_TRITON else function

    return decorate


@dataclass(frozen=True)
class Target:
    """What tile tables need to know about a card. The defaults suit any."""

    hopper: bool = False
    overlaps_launches: bool = False
    lanes: int = 32
    rdna: bool = False  # tiles that suit other cards spill registers there
    processors: int = 64
    fp8: torch.dtype | None = None  # the e4m3 type that its matrix units take
    capability: int = 0  # of an NVIDIA card

    def warps(self, threads: int) -> int:
        return max(1, threads // self.lanes)


@functools.cache
def target() -> Target:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Target()
    driver = triton.runtime.driver.active
    found = driver.get_current_target()
    capability = found.arch if found.backend == "cuda" else 0
    rdna = found.backend == "hip" and found.warp_size == 32
    card = driver.utils.get_device_properties(driver.get_current_device())
    fp8 = None
    if found.arch == "gfx942":
        fp8 = torch.float8_e4m3fnuz
    elif capability >= 89 or str(found.arch).startswith(("gfx95", "gfx12")):
        fp8 = torch.float8_e4m3fn
    lanes, processors = found.warp_size, card["multiprocessor_count"]
    return Target(capability == 90, capability >= 90, lanes, rdna, processors, fp8, capability)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """A kernel with an OVERLAP parameter, its last, must call `await_inputs(OVERLAP)`."""
    if kernel.arg_names[-1] == "OVERLAP":
        constants["OVERLAP"] = target().overlaps_launches
        if target().overlaps_launches:
            constants["launch_pdl"] = True
    constants["enable_fp_fusion"] = True  # Triton 3.9 warns that its default is to change
    if (pending := _pending.get()) is None:
        kernel.run(*args, grid=grid, warmup=False, **constants)
    elif (key := (kernel.fn, _outline(args), *constants.items())) not in pending:
        pending[key] = kernel.run(*args, grid=grid, warmup=True, **constants)


def _outline(value: Any) -> object:
    """Equal for layers that are alike. Triton takes a millisecond to find that out for itself."""
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    value = getattr(value, "base", value)  # a descriptor's tensor
    return (value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value


def hash_triton_meanwhile() -> None:
    """The first launch needs a digest of Triton's files, which takes half a second."""
    threading.Thread(target=triton.runtime.cache.triton_key, name="digest", daemon=True).start()


@contextlib.contextmanager
def compiling_only(on_progress: Callable[[int, int], None]) -> Iterator[None]:
    """Inside, `launch` runs nothing and leaves outputs unwritten, while all cores compile.

    `on_progress` gets how many kernels are ready, and how many there are.
    """
    pending: dict[object, Any] = {}
    device = torch.cuda.current_device()
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(cores, initializer=lambda: torch.cuda.set_device(device))
    with pool, triton.AsyncCompileMode(pool):
        outside = _pending.set(pending)
        try:
            yield
        finally:
            _pending.reset(outside)
        futures = {kernel.future for kernel in pending.values() if hasattr(kernel, "future")}
        builds = [pool.submit(_build_launcher, future) for future in futures]
        for done, build in enumerate(as_completed(builds), 1):
            build.result()
            on_progress(done, len(builds))


def _build_launcher(compiling: Future[Any]) -> None:
    """Into Triton's cache, as it takes as long as the kernel. The first launch then loads it.

    The one made here is dropped. All launchers are modules of one name, so a thread that loads one
    may get another thread's.
    """
    kernel = compiling.result()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@jit()
def await_inputs(OVERLAP: tl.constexpr, FOR_NEXT: tl.constexpr = False) -> None:
    """Where launches overlap, a kernel starts while earlier ones still run, and waits here.

    Above this call it may read only what no kernel of the forward pass writes, such as weights
    and the step's layout, and write nothing. Every program must reach it.
    With FOR_NEXT the next kernel starts only after the wait, so it too may read these inputs.
    """
    if OVERLAP:
        if FOR_NEXT:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@jit()
def load_runs(
    base: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    ALIGNED: tl.constexpr = True,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """A load that gives each thread one run, the last axis, and deals the runs out in order.

    Given a choice of axes, each version of Triton spreads threads in its own way, and tensors that
    differ in that meet through shared memory. This leaves it no choice. A run's offsets count up
    by one, and if ALIGNED from a multiple of its length. Runs that are not `inside` are zeros.
    """
    RUN: tl.constexpr = offsets.shape[len(offsets.shape) - 1]
    mask = tl.broadcast_to(inside, offsets.shape)
    if RUN == 1:
        runs, mask = tl.max_contiguous(tl.ravel(offsets), 1), tl.ravel(mask)
    else:
        runs = tl.reshape(offsets, (offsets.numel // RUN, RUN))
        mask = tl.max_constancy(tl.reshape(mask, runs.shape), (1, RUN if ALIGNED else 1))
        if ALIGNED:
            runs = tl.max_contiguous(tl.multiple_of(runs, (1, RUN)), (1, RUN))
    values = tl.load(base + runs, mask, other=0, eviction_policy="evict_first" if ONCE else "")
    return tl.reshape(values, offsets.shape)


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def padded(size: int) -> int:
    """The next power of two, which every side of a Triton block must be."""
    return 1 << (size - 1).bit_length()

"""Triton, where there is one: importing it, describing its target, and launching kernels."""

from __future__ import annotations

import contextlib
import functools
import os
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
_pending: ContextVar[set[Any] | None] = ContextVar("kernels being compiled", default=None)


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
    return Target(
        capability == 90, capability >= 90, found.warp_size, rdna, card["multiprocessor_count"], fp8
    )


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """A kernel with an OVERLAP parameter, its last, must call `await_inputs(OVERLAP)`."""
    if kernel.arg_names[-1] == "OVERLAP":
        constants["OVERLAP"] = target().overlaps_launches
        if target().overlaps_launches:
            constants["launch_pdl"] = True
    pending = _pending.get()
    compiled = kernel.run(*args, grid=grid, warmup=pending is not None, **constants)
    if pending is not None:
        pending.add(compiled)


@contextlib.contextmanager
def compiling_only(on_progress: Callable[[int, int], None]) -> Iterator[None]:
    """Inside, `launch` runs nothing and leaves outputs unwritten, while all cores compile.

    `on_progress` gets how many kernels are ready, and how many there are.
    """
    pending: set[Any] = set()
    device = torch.cuda.current_device()
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(cores, initializer=lambda: torch.cuda.set_device(device))
    with pool, triton.AsyncCompileMode(pool):
        outside = _pending.set(pending)
        try:
            yield
        finally:
            _pending.reset(outside)
        futures = [kernel.future for kernel in pending if hasattr(kernel, "future")]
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
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Where launches overlap, a kernel starts while earlier ones still run, and waits here.

    Above this call it may read only what no kernel of the forward pass writes, such as weights
    and the step's layout, and write nothing. Every program must reach it.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def padded(size: int) -> int:
    """The next power of two, which every side of a Triton block must be."""
    return 1 << (size - 1).bit_length()

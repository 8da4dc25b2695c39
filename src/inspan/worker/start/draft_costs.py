"""Timing steps of some sizes, once, so that the number of drafts never depends on a clock."""

import time
from collections.abc import Callable
from functools import partial

import torch

from inspan.core.model.speculation import DraftCosts, Speculation
from inspan.core.protocol.pools import Capacity, Full
from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import Admission, Copy, StepPlan
from inspan.kernels.toolchain import ceil_div
from inspan.worker.device import Device
from inspan.worker.step.runner import Runner

_GPU_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_CPU_SIZES = (1, 2, 8)  # a larger step could take many seconds, and grows in proportion


def measure_drafts(
    runner: Runner,
    device: Device,
    capacity: Capacity,
    speculation: Speculation,
    weight_bytes: int,
    tick: Callable[[], None] = lambda: None,
) -> DraftCosts:
    """All ranks do this together. No pages are granted, so all rows share page 0."""
    drafting, most = runner.drafting, capacity.decoded_tokens
    if drafting is None or speculation.is_fixed or most < 2:
        return DraftCosts(speculation, trims=bool(drafting and drafting.trims))
    sizes = sorted({min(size, most) for size in (_GPU_SIZES if device.is_gpu else _CPU_SIZES)})
    width, state = 1 + speculation.drafts, runner.slots.state
    slots = list(range(ceil_div(sizes[-1], width)))
    blank = [
        Copy(index, None, 0) for index, pool in enumerate(capacity.pools) if pool.keeps.in_place
    ]
    admissions = [Admission(slot, [0], 1, Sampling()) for slot in slots]
    first = StepPlan(slots, [0] * len(slots), [1] * len(slots), admissions, copies=blank)
    runner.collect(runner.launch(first))
    # Different tokens, as they go to different experts.
    tokens = torch.arange(state.next_tokens.numel()).view(state.next_tokens.shape) * 97

    def plan_of(size: int) -> StepPlan:
        counts = [min(width, size - done) for done in range(0, size, width)]
        return StepPlan(slots[: len(counts)], [1] * len(counts), counts)

    def least_seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(3 if device.is_gpu else 2):
            state.lengths.fill_(1)
            tokens.add_(89)  # or a cache of experts would hold all that the last run needed
            state.next_tokens.copy_(tokens % runner.vocab_size)
            start = time.perf_counter()
            work()
            state.lengths.cpu()  # waits for the device
            times.append(time.perf_counter() - start)
            tick()
        return min(times)

    seconds = [least_seconds(partial(runner.compute, plan_of(size))) for size in sizes]
    seconds = [min(seconds[index:]) for index in range(len(sizes))]  # noise only ever adds
    slope = (seconds[-1] - seconds[-2]) / (sizes[-1] - sizes[-2])
    drafter = drafting.drafter
    one_pass = plan_of(min(width, sizes[-1]) if drafter and drafter.is_block else 2)
    token_bytes = (
        sum(n for keeps, n in runner.pools.page_bytes if keeps == Full()) / capacity.page_size
    )
    return DraftCosts(
        speculation,
        drafting.trims,
        tokens=(*sizes, most + 1),
        seconds=(*seconds, seconds[-1] + slope * (most + 1 - sizes[-1])),
        context_seconds=seconds[0] * token_bytes / max(weight_bytes, 1),
        pass_seconds=least_seconds(partial(runner.propose, one_pass)) if drafter else 0.0,
        has_one_pass=bool(drafter and drafter.is_block),
    )

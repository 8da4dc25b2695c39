"""What to do differently after a breakdown that would otherwise happen again."""

from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.errors import Cause
from inspan.core.messages import Capacity
from inspan.core.settings import DEFAULT_GPU_SHARE, Settings
from inspan.engine.workers import Breakdown

_LEAST_STEP_TOKENS = 256
_UNMEASURED_STEP_TOKENS = 2048
_LEAST_GPU_SHARE = 0.3
_GPU_SHARE_STEP = 0.05


class Remedy(NamedTuple):
    settings: Settings
    announcement: str
    rejects_route: bool = False


def find_remedy(
    breakdown: Breakdown, settings: Settings, capacity: Capacity | None
) -> Remedy | None:
    """`capacity` is that of the last life that got ready."""
    if breakdown.incident.cause == Cause.GPU_OUT_OF_MEMORY:
        return _use_less_memory(breakdown, settings, capacity)
    if breakdown.phase == "capturing" and not settings.enforce_eager:
        return Remedy(replace(settings, enforce_eager=True), "Going on with --enforce-eager.")
    if breakdown.is_link and settings.transport == "auto":
        return Remedy(settings, "Moving to the next transport.", rejects_route=True)
    return None


def _use_less_memory(
    breakdown: Breakdown, settings: Settings, capacity: Capacity | None
) -> Remedy | None:
    if breakdown.phase not in ("compiling", "warming up", "capturing", "serving"):
        return None  # the weights or a cache of the user's size do not fit
    flags = []
    known = (settings.max_num_batched_tokens, capacity.max_num_batched_tokens if capacity else 0)
    step_tokens = min(filter(None, known), default=_UNMEASURED_STEP_TOKENS) // 2
    if step_tokens >= _LEAST_STEP_TOKENS:
        settings = replace(settings, max_num_batched_tokens=step_tokens)
        flags.append(f"--max-num-batched-tokens {step_tokens}")
    share = round((settings.gpu_memory_utilization or DEFAULT_GPU_SHARE) - _GPU_SHARE_STEP, 2)
    has_cache = breakdown.phase in ("capturing", "serving")
    if has_cache and not settings.num_gpu_blocks_override and share >= _LEAST_GPU_SHARE:
        settings = replace(settings, gpu_memory_utilization=share)
        flags.append(f"--gpu-memory-utilization {share}")
    return Remedy(settings, f"Going on with {' '.join(flags)}.") if flags else None

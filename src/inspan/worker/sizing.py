"""Sharing the device's memory between weights, steps and the cache."""

from collections.abc import Callable
from dataclasses import dataclass

from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings

_GIB = 1 << 30
_GPU_SHARE = 0.9
_CPU_SHARE_OF_FREE = 0.5  # the rest of the machine has other work to do
_GPU_RESERVE = 512 << 20  # for graphs, and for libraries that allocate on first use
_MOST_CACHED_TOKENS = 2**31 - 1  # places in the cache are int32


@dataclass(frozen=True)
class Memory:
    """Bytes, measured before loading and after the largest step."""

    is_gpu: bool
    total: int
    free_before: int
    free_after: int


def default_step_tokens(is_gpu: bool, total_memory: int) -> int:
    """Large enough to use the device well, small enough not to hold up other streams for long."""
    if not is_gpu:
        return 512
    return 8192 if total_memory >= 60 * _GIB else 2048


def require_room_for_weights(weight_bytes: int, free: int, is_gpu: bool) -> None:
    if weight_bytes > free:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY if is_gpu else Cause.HOST_OUT_OF_MEMORY,
            f"The weights take {_gib(weight_bytes)}, and {_gib(free)} is free.",
            "Close other programs that hold memory, or use a smaller model or a 16-bit --dtype.",
        )


def cache_bytes(memory: Memory, share: float | None) -> int:
    """`share` is --gpu-memory-utilization: the part of the total that this worker may take."""
    if share is None and not memory.is_gpu:
        return int(memory.free_after * _CPU_SHARE_OF_FREE)
    allowed = int(memory.total * (share or _GPU_SHARE)) - (memory.free_before - memory.free_after)
    return max(0, min(allowed, memory.free_after) - (_GPU_RESERVE if memory.is_gpu else 0))


def fit_cache(
    settings: Settings, length: int, token_bytes: int, memory: Memory, notify: Callable[[str], None]
) -> tuple[int, int]:
    """The number of pages, and the longest sequence that will be served."""
    page_size = settings.block_size
    if pages := settings.num_gpu_blocks_override:
        grow = "raise --num-gpu-blocks-override"
        if pages * page_size * token_bytes > memory.free_after:
            raise InspanError(
                Cause.GPU_OUT_OF_MEMORY if memory.is_gpu else Cause.HOST_OUT_OF_MEMORY,
                f"{pages:,} blocks take {_gib(pages * page_size * token_bytes)}, "
                f"and {_gib(memory.free_after)} is free.",
                "Lower --num-gpu-blocks-override, or leave it out.",
            )
    else:
        grow = "raise --gpu-memory-utilization"
        tokens = cache_bytes(memory, settings.gpu_memory_utilization) // token_bytes
        pages = min(tokens, _MOST_CACHED_TOKENS) // page_size

    room = pages * page_size
    if room >= length:
        return pages, length
    shortfall = (
        f"A sequence of {length:,} tokens needs {_gib(length * token_bytes)} of cache, "
        f"and there is room for {room:,} tokens ({_gib(room * token_bytes)})."
    )
    if room < 2:
        fix = f"Free some memory, lower --max-num-batched-tokens, or {grow}."
        raise InspanError(Cause.KV_CACHE_TOO_SMALL, shortfall, fix)
    if settings.max_model_len:
        fix = f"Lower --max-model-len to {room}, or {grow}."
        raise InspanError(Cause.KV_CACHE_TOO_SMALL, shortfall, fix)
    notify(f"{shortfall} Serving with --max-model-len {room}; for more, {grow}.")
    return pages, room


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"

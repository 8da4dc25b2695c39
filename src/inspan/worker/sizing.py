"""Sharing the device's memory between weights, steps and the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from inspan.core.errors import Cause, InspanError
from inspan.core.messages import Capacity
from inspan.core.settings import DEFAULT_GPU_SHARE, Settings

_GIB = 1 << 30
_CPU_SHARE_OF_FREE = 0.5  # the rest of the machine has other work to do
_GPU_RESERVE = 512 << 20  # for graphs, and for libraries that allocate on first use
_MOST_CACHED_TOKENS = 2**31 - 1  # places in the cache are int32
_LEAST_SNAPSHOTS_WANTED = 64
_LEAST_STATES = 4  # that a long context may not squeeze out


@dataclass(frozen=True)
class Memory:
    """Bytes, measured after the largest step."""

    is_gpu: bool
    total: int
    free: int
    taken: int  # by this rank
    sharers: int = 1  # ranks on the device

    def without(self, size: int) -> "Memory":
        """As it will be once each rank on the device has taken so much more."""
        return replace(self, free=max(self.free - size * self.sharers, 0), taken=self.taken + size)


class TokenBytes(NamedTuple):
    """What one token takes in a rank's full layers, and in its window layers."""

    full: int
    window: int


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
            "Close other programs that hold memory, spread the model with --tensor-parallel-size, "
            "or use a smaller model or a 16-bit --dtype.",
        )


def cache_bytes(memory: Memory, share: float | None) -> int:
    """`share` is --gpu-memory-utilization: the part of the device that its ranks may take."""
    free = memory.free // memory.sharers
    if share is None and not memory.is_gpu:
        return int(free * _CPU_SHARE_OF_FREE)
    allowed = int(memory.total * (share or DEFAULT_GPU_SHARE)) // memory.sharers - memory.taken
    return max(0, min(allowed, free) - (_GPU_RESERVE if memory.is_gpu else 0))


def cache_pages(settings: Settings, token_bytes: int, memory: Memory) -> int:
    page_bytes = settings.block_size * token_bytes
    most = _MOST_CACHED_TOKENS // settings.block_size
    pages = settings.num_gpu_blocks_override
    if pages is None:
        budget = cache_bytes(memory, settings.gpu_memory_utilization)
        return min(budget // page_bytes, most) if page_bytes else most
    if pages > most or pages * page_bytes > memory.free // memory.sharers:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY if memory.is_gpu else Cause.HOST_OUT_OF_MEMORY,
            f"{pages:,} blocks take {_gib(pages * page_bytes)}, "
            f"and {_gib(memory.free // memory.sharers)} is free.",
            "Lower --num-gpu-blocks-override, or leave it out.",
        )
    return pages


def reserve_for_images(
    settings: Settings, size: int, memory: Memory, notify: Callable[[str], None]
) -> Memory:
    if 4 * size > cache_bytes(memory, settings.gpu_memory_utilization):
        notify(
            f"{_gib(size)} is kept free for the largest image. "
            "--language-model-only gives it to the cache."
        )
    return memory.without(size)


def state_cells(
    settings: Settings, slots: int, cell_bytes: int, token_bytes: int, memory: Memory
) -> int:
    """At most half of the cache's memory, and less if the user asked for more tokens than that."""
    snapshots = max(slots, _LEAST_SNAPSHOTS_WANTED) if settings.enable_prefix_caching else 0
    if not cell_bytes:
        return slots + snapshots
    budget = cache_bytes(memory, settings.gpu_memory_utilization)
    blocks = -(-(settings.max_model_len or 0) // settings.block_size)
    promised = (settings.num_gpu_blocks_override or blocks) * settings.block_size * token_bytes
    beside_promised = max((budget - promised) // cell_bytes, _LEAST_STATES)
    half = budget // cell_bytes // (2 if token_bytes else 1)
    return max(min(slots + snapshots, half, beside_promised), 1)


def fit_slots(settings: Settings, slots: int, cells: int, notify: Callable[[str], None]) -> int:
    """How many sequences may run at once. A quarter of the cells is kept for snapshots."""
    most = cells - (cells // 4 if settings.enable_prefix_caching else 0)
    if most < slots:
        notify(
            f"There is room for the recurrent state of {most} running sequences. Serving with "
            f"--max-num-seqs {most}; for more, raise --gpu-memory-utilization."
        )
    return min(most, slots)


def split_pages(pages: int, token_bytes: TokenBytes, limits: Capacity) -> tuple[int, int]:
    """Full pages and window pages, in the memory that `pages` of each would take."""
    never_slides = limits.max_model_len <= limits.window or pages < limits.least_window_pages
    if never_slides or not token_bytes.window:
        return pages, pages
    budget = pages * sum(token_bytes)
    longest = -(-limits.max_model_len // limits.page_size)
    two_steps = 2 * -(-limits.max_num_batched_tokens // limits.page_size)
    every_slot = limits.max_num_seqs * limits.window_span + two_steps
    # What running sequences leave of the pool keeps prefixes, so it may have half in any case.
    useful = max(every_slot, budget // 2 // token_bytes.window)
    beside_longest = (budget - longest * token_bytes.full) // token_bytes.window
    window = min(pages, useful, max(beside_longest, limits.window_span + two_steps))
    # Without full layers, full pages are only names, and need not outnumber what they can name.
    windows_in_longest = -(-limits.max_model_len // limits.window)
    most = min(window * windows_in_longest, _MOST_CACHED_TOKENS // limits.page_size)
    if not token_bytes.full:
        return most, window
    return min((budget - window * token_bytes.window) // token_bytes.full, most), window


def fit_length(
    settings: Settings,
    length: int,
    pages: int,
    token_bytes: int,
    notify: Callable[[str], None],
    is_restart: bool,
) -> int:
    """The longest sequence that will be served. At a restart, a shorter one beats losing all."""
    flag = (
        "num-gpu-blocks-override" if settings.num_gpu_blocks_override else "gpu-memory-utilization"
    )
    grow = f"raise --{flag}"
    room = pages * settings.block_size
    if room >= length:
        return length
    shortfall = (
        f"A sequence of {length:,} tokens needs {_gib(length * token_bytes)} of cache, "
        f"and there is room for {room:,} tokens ({_gib(room * token_bytes)})."
    )
    if room < 2:
        fix = f"Free some memory, lower --max-num-batched-tokens, or {grow}."
        raise InspanError(Cause.KV_CACHE_TOO_SMALL, shortfall, fix)
    if settings.max_model_len and not is_restart:
        fix = f"Lower --max-model-len to {room}, or {grow}."
        raise InspanError(Cause.KV_CACHE_TOO_SMALL, shortfall, fix)
    notify(f"{shortfall} Serving with --max-model-len {room}; for more, {grow}.")
    return room


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"

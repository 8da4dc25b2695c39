"""Sharing the devices' memory between weights, steps and the pools. Pure, but for `notify`."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import asdict, replace

from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.messages import Model, Opened
from inspan.core.protocol.pools import (
    Capacity,
    Costs,
    Full,
    Memory,
    Pool,
    State,
    StepLimits,
    Window,
)
from inspan.core.settings import DEFAULT_GPU_SHARE, Settings

Notify = Callable[[str], None]
_GIB = 1 << 30
_HOST_SHARE_OF_FREE = 0.5  # the rest of the machine has other work to do
_HOST_SHARE_FOR_MODEL = 0.75
_MARGIN = _GIB  # for loaded code and the allocator's waste, and again for an image
_MARGIN_SHARE = 0.03  # as widths are rounded, and a drafter has pages too
GPU_RESERVE = 512 << 20  # for graphs, and for libraries that allocate on first use
_LIBRARY_BYTES = 256 << 20
_MOST_INDEXED_TOKENS = 32768  # each is a row of a launch's grid, which has at most 65,535
_STEP_BYTES = 32  # for each value of the stream
_LOGIT_BYTES = 8
_MOST_CACHED_TOKENS = 2**31 - 1  # the slot mapping is int32
_LEAST_SNAPSHOTS_WANTED = 64
_ENCODER_STEP_TOKENS = 2048
_LEAST_WIDE_LAYER = 3584**2  # a 7B model's
_LEAST_STATES = 4  # that a long context may not squeeze out


class _PageBytes(NamedTuple):
    """Of a rank's layers, by what they keep. In a pipeline, a stage may lack any kind."""

    full: int
    window: int
    state: int

    @classmethod
    def of(cls, costs: Costs) -> "_PageBytes":
        kinds = Full, Window, State
        return cls(*(sum(n for keeps, n in costs.page_bytes if type(keeps) is k) for k in kinds))


def step_limits(
    settings: Settings, model: Model, ranks: list[Opened], notify: Notify
) -> StepLimits:
    spec = model.spec
    size = settings.tensor_parallel_size
    for first in range(0, len(ranks), size):
        if len(dtypes := {rank.dtype for rank in ranks[first : first + size]}) > 1:
            raise InspanError(
                Cause.DTYPE_UNSUPPORTED,
                f"Ranks that split a layer would compute in {' and '.join(sorted(dtypes))}.",
                "Name a type that all of them have, such as --dtype half, or use "
                "--pipeline-parallel-size.",
            )
    default = min(default_step_tokens(rank) for rank in ranks)
    if spec.is_encoder:  # no stream waits for its steps
        default = max(default, _ENCODER_STEP_TOKENS)
    tokens = settings.max_num_batched_tokens or max(default, settings.max_num_seqs)
    if spec.is_indexed and tokens > _MOST_INDEXED_TOKENS:
        tokens = _MOST_INDEXED_TOKENS
        notify(
            "Indexed attention takes no larger step. "
            f"Serving with --max-num-batched-tokens {tokens}."
        )
    whole_image = spec.vision.most_tokens if spec.vision and spec.vision.is_two_way else 0
    if tokens < whole_image:
        tokens = whole_image
        notify(
            "This model takes each image in one step. "
            f"Serving with --max-num-batched-tokens {tokens}."
        )
    length = settings.max_model_len or spec.default_length
    slots = min(settings.max_num_seqs, tokens)  # each needs a token a step
    # A stage's ranks must pad alike, or their collectives would differ.
    on_gpus = min((_graph_tokens(rank) for rank in ranks if rank.kind != "cpu"), default=0)
    graph_tokens = 0 if settings.enforce_eager else min(tokens, on_gpus)
    drafts = max(min(model.speculation.drafts, tokens - 1, length - 3), 0)
    types = {"float32" if rank.kind == "cpu" else rank.dtype for rank in ranks}
    sizes = length, slots, tokens, settings.block_size, whole_image, graph_tokens, drafts
    ample = _ample_tokens(spec, size, ranks) if graph_tokens else 0
    return StepLimits(*sizes, has_unlike_stages=len(types) > 1, ample_tokens=ample)


def room_for_model(settings: Settings, spec: ModelSpec, limits: StepLimits, rank: Opened) -> int:
    """An estimate, before anything is loaded, of the bytes that weights and the cache may take."""
    is_gpu, free = rank.kind != "cpu", rank.free_bytes
    share = _asked_share(settings, is_gpu)
    if share is None and not is_gpu:
        return int(free * _HOST_SHARE_FOR_MODEL) // rank.sharers
    allowed = min(int(rank.total_bytes * (share or DEFAULT_GPU_SHARE)), free) // rank.sharers
    tokens = limits.max_num_batched_tokens
    return max(allowed - ample_working_bytes(settings, spec, tokens, allowed), 0)


def ample_working_bytes(settings: Settings, spec: ModelSpec, step_tokens: int, card: int) -> int:
    """For placing weights: too little fails the start, and too much only moves a layer."""
    margin = _MARGIN * (1 + bool(spec.vision)) + int(card * _MARGIN_SHARE)
    return working_bytes(settings, spec, step_tokens) + margin


def working_bytes(settings: Settings, spec: ModelSpec, step_tokens: int) -> int:
    """A low estimate of what a rank needs beside weights and the cache."""
    logits = settings.max_num_seqs * spec.vocab_size * _LOGIT_BYTES // settings.tensor_parallel_size
    return GPU_RESERVE + _LIBRARY_BYTES + step_tokens * spec.stream_width * _STEP_BYTES + logits


def fit_pools(
    settings: Settings, limits: StepLimits, ranks: list[Costs], is_restart: bool, notify: Notify
) -> Capacity:
    """Each pool is as large as the rank that has least room for it allows."""
    if not any(rank.page_bytes for rank in ranks):  # an encoder
        return Capacity(**asdict(limits), pools=(Pool(Full(), 1),))
    kept = dict.fromkeys([Full(), *(keeps for rank in ranks for keeps, _ in rank.page_bytes)])
    windows = [keeps for keeps in kept if isinstance(keeps, Window)]
    window = max(windows, key=lambda one: one.tokens, default=None)
    shares = [(_PageBytes.of(rank), _beside_images(settings, rank, notify)) for rank in ranks]
    cells = 0
    if State() in kept:
        cells = min(_state_cells(settings, limits, *share) for share in shares)
        limits = replace(limits, max_num_seqs=_fit_slots(settings, limits, cells, notify))

    splits = []
    for costs, memory in shares:
        pages = _cache_pages(
            settings, limits, costs.full + costs.window, memory, cells * costs.state
        )
        if window and not settings.num_gpu_blocks_override:
            splits.append(_split_pages(pages, costs, limits, window))
        else:
            splits.append((pages, pages))
    pages, window_pages = map(min, zip(*splits, strict=True))
    sizes = {Full: pages, Window: window_pages, State: cells}
    each = max(costs.full or costs.window for costs, _ in shares) // limits.page_size
    grow = _way_to_more_pages(settings, ranks)
    length = _fit_length(settings, limits.max_model_len, pages, each, grow, notify, is_restart)
    pools = tuple(Pool(keeps, sizes[type(keeps)]) for keeps in kept)
    return Capacity(**asdict(replace(limits, max_model_len=length)), pools=pools)


def describe_pools(capacity: Capacity) -> str:
    """In tokens, to follow "a cache of"."""
    words = f"{capacity.pages * capacity.page_size:,}"
    for pool in capacity.pools[1:]:
        if isinstance(pool.keeps, Window):
            words += f" ({pool.size * capacity.page_size:,} in window layers)"
        else:
            words += f", with {pool.size:,} recurrent states"
    return words


def least_window_pages(window: Window, limits: StepLimits) -> int:
    """With which one sequence can always go on."""
    return window.span(limits.page_size) + -(-limits.whole_image // limits.page_size)


def require_room_for_weights(weight_bytes: int, free: int, is_gpu: bool) -> None:
    if weight_bytes > free:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY if is_gpu else Cause.HOST_OUT_OF_MEMORY,
            f"The weights take {_gib(weight_bytes)}, and {_gib(free)} is free.",
            "Close other programs that hold memory, spread the model with --tensor-parallel-size, "
            "or use a smaller model or a 16-bit --dtype.",
        )


def default_step_tokens(rank: Opened) -> int:
    """Large enough to use the device well, small enough not to hold up other streams for long."""
    if rank.kind == "discrete":
        if rank.pages_experts:  # a step of any length then waits for nearly all to cross the bus
            return 8192 if rank.total_bytes >= 10 * _GIB else 4096
        return 8192 if rank.total_bytes >= 60 * _GIB else 2048
    return 1024 if rank.kind == "integrated" else 512  # whose memory says nothing of their speed


def _graph_tokens(rank: Opened) -> int:
    """Past this a step outlasts its launches, and padding would only cost."""
    return rank.can_capture * (512 if rank.kind == "discrete" else 64)


def _ample_tokens(spec: ModelSpec, tensor_size: int, ranks: list[Opened]) -> int:
    """With a quarter of the step in fixed costs. Experts and narrow layers have far more."""
    is_wide = spec.hidden_size**2 >= _LEAST_WIDE_LAYER * tensor_size
    if spec.has_experts or not (is_wide and all(rank.can_capture for rank in ranks)):
        return 0
    return 1536 if spec.quantisation else 384  # each step unpacks the weights anew


def without(memory: Memory, size: int) -> Memory:
    """As it will be once each rank on the device has taken so much more."""
    free = max(memory.free - size * memory.sharers, 0)
    return replace(memory, free=free, taken=memory.taken + size)


def _asked_share(settings: Settings, is_gpu: bool) -> float | None:
    """In a pipeline that has both, it is for the GPUs alone."""
    is_beside_gpus = settings.cpu_stages and settings.gpu_count and not is_gpu
    return None if is_beside_gpus else settings.gpu_memory_utilization


def cache_bytes(settings: Settings, memory: Memory) -> int:
    """--gpu-memory-utilization is the part of the device that its ranks may take."""
    share, free = _asked_share(settings, memory.is_gpu), memory.free // memory.sharers
    if share is None and memory.is_hosts:
        return int(free * _HOST_SHARE_OF_FREE)
    allowed = int(memory.total * (share or DEFAULT_GPU_SHARE)) // memory.sharers - memory.taken
    return max(0, min(allowed, free) - (GPU_RESERVE if memory.is_gpu else 0))


def _beside_images(settings: Settings, rank: Costs, notify: Notify) -> Memory:
    is_costly = 4 * rank.image_bytes > cache_bytes(settings, rank.memory)
    if is_costly and not settings.kv_cache_memory_bytes:
        notify(
            f"{_gib(rank.image_bytes)} is kept free for the largest image. "
            "--language-model-only gives it to the cache."
        )
    return without(rank.memory, rank.image_bytes)


def _pool_bytes(settings: Settings, memory: Memory, state_bytes: int = 0) -> int:
    """For all the pools, less what the states have taken."""
    if (asked := settings.kv_cache_memory_bytes) is None:
        return cache_bytes(settings, without(memory, state_bytes))
    if asked > (free := memory.free // memory.sharers):
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY if memory.is_gpu else Cause.HOST_OUT_OF_MEMORY,
            f"The cache is to take {_gib(asked)}, and {_gib(free)} is free.",
            "Lower --kv-cache-memory-bytes, or leave it out.",
        )
    return max(asked - state_bytes, 0)


def _cache_pages(
    settings: Settings, limits: StepLimits, page_bytes: int, memory: Memory, state_bytes: int
) -> int:
    most = _MOST_CACHED_TOKENS // limits.page_size
    pages = settings.num_gpu_blocks_override
    if pages is None:
        if memory.is_gpu and memory.is_hosts:  # unlike a CPU, it takes its pages at once
            most = min(most, limits.max_num_seqs * -(-limits.max_model_len // limits.page_size))
        budget = _pool_bytes(settings, memory, state_bytes)
        return min(budget // page_bytes, most) if page_bytes else most
    memory = without(memory, state_bytes)
    if pages > most or pages * page_bytes > memory.free // memory.sharers:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY if memory.is_gpu else Cause.HOST_OUT_OF_MEMORY,
            f"{pages:,} blocks take {_gib(pages * page_bytes)}, "
            f"and {_gib(memory.free // memory.sharers)} is free.",
            "Lower --num-gpu-blocks-override, or leave it out.",
        )
    return pages


def _state_cells(settings: Settings, limits: StepLimits, costs: _PageBytes, memory: Memory) -> int:
    """At most half of the cache's memory, and less if the user asked for more tokens than that."""
    slots, page_bytes = limits.max_num_seqs, costs.full + costs.window
    snapshots = max(slots, _LEAST_SNAPSHOTS_WANTED) if settings.enable_prefix_caching else 0
    if not costs.state:
        return slots + snapshots
    budget = _pool_bytes(settings, memory)
    blocks = -(-(settings.max_model_len or 0) // limits.page_size)
    promised = (settings.num_gpu_blocks_override or blocks) * page_bytes
    beside_promised = max((budget - promised) // costs.state, _LEAST_STATES)
    half = budget // costs.state // (2 if page_bytes else 1)
    return max(min(slots + snapshots, half, beside_promised), 1)


def _fit_slots(settings: Settings, limits: StepLimits, cells: int, notify: Notify) -> int:
    """How many sequences may run at once. A quarter of the cells is kept for snapshots."""
    most = cells - (cells // 4 if settings.enable_prefix_caching else 0)
    if most < limits.max_num_seqs:
        flag = (
            "kv-cache-memory-bytes" if settings.kv_cache_memory_bytes else "gpu-memory-utilization"
        )
        notify(
            f"There is room for the recurrent state of {most} running sequences. Serving with "
            f"--max-num-seqs {most}; for more, raise --{flag}."
        )
    return min(most, limits.max_num_seqs)


def _split_pages(
    pages: int, costs: _PageBytes, limits: StepLimits, window: Window
) -> tuple[int, int]:
    """Full pages and window pages, in the memory that `pages` of each would take."""
    length, span = limits.max_model_len, window.span(limits.page_size)
    if length <= window.tokens or pages < least_window_pages(window, limits) or not costs.window:
        return pages, pages
    budget = pages * (costs.full + costs.window)
    longest = -(-length // limits.page_size)
    two_steps = 2 * -(-limits.max_num_batched_tokens // limits.page_size)
    every_slot = limits.max_num_seqs * span + two_steps
    # What running sequences leave of the pool keeps prefixes, so it may have half in any case.
    useful = max(every_slot, budget // 2 // costs.window)
    beside_longest = (budget - longest * costs.full) // costs.window
    own = min(pages, useful, max(beside_longest, span + two_steps))
    # Without full layers, full pages are only names, and need not outnumber what they can name.
    most = min(own * -(-length // window.tokens), _MOST_CACHED_TOKENS // limits.page_size)
    return min((budget - own * costs.window) // costs.full, most) if costs.full else most, own


def _way_to_more_pages(settings: Settings, ranks: list[Costs]) -> str:
    if settings.num_gpu_blocks_override:
        return "raise --num-gpu-blocks-override"
    if settings.kv_cache_memory_bytes:
        return "raise --kv-cache-memory-bytes"
    if not settings.max_model_len and any(rank.offloads_more for rank in ranks):
        return "pass --max-model-len, which leaves fewer weights on the card"
    return "raise --gpu-memory-utilization"


def _fit_length(
    settings: Settings,
    length: int,
    pages: int,
    token_bytes: int,
    grow: str,
    notify: Notify,
    is_restart: bool,
) -> int:
    """The longest sequence that will be served. At a restart, a shorter one beats losing all."""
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

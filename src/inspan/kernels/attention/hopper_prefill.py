"""Prefill attention for Hopper, in Gluon: the layer of Triton that leaves scheduling to its user.

A program has three groups of warps. One copies keys and values from their pages into a ring in
shared memory. The other two have half of a tile's queries each. They compute one block's softmax
while the matrix units sum the values of the block before, so entry i of a tile's run through the
ring has the keys of block i and the values of block i - 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from inspan.kernels.attention.online_softmax import scaled_and_gated, score_scale, sink_scores
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache
from inspan.kernels.step import read_row
from inspan.kernels.toolchain import await_inputs, launch, target

_copy_in = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_BLOCK_VALUES = 16384  # of keys, and as many of values
_GROUP_THREADS = gl.constexpr(128)
_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)
_HALF = gl.constexpr(64)  # of a tile's queries


def _jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: gluon.jit(function, do_not_specialize=varying)


def hopper_prefill(
    queries: Tensor,
    cache: LayerCache,
    layout: AttentionLayout,
    tiles: Tensor,
    extras: HeadExtras,
    out: Tensor,
) -> None:
    """For heads of 128 or 256 values in 16 bits, whole runs of 16 to a page, and tiles of 128."""
    _, heads, head_size = queries.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    jobs = heads * len(tiles)
    launch(
        _attend_in_groups,
        (min(jobs, target().processors),),
        *(queries, extras.gates, extras.sinks, cache.keys, cache.values, layout.page_table, tiles),
        *(out, queries.stride(0), layout.page_table.stride(0), jobs),
        HEAD_STRIDE=queries.stride(1),
        SCALE=score_scale(head_size),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=page_size,
        KEYS=_BLOCK_VALUES // head_size,
        STAGES=3 if head_size == 128 else 2,
        num_warps=4,
        maxnreg=168,
    )


@_jit("table_stride", "jobs")
def _attend_in_groups(
    queries: gl.tensor,
    gates: gl.tensor,
    sinks: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    page_table: gl.tensor,
    tiles: gl.tensor,
    out: gl.tensor,
    query_stride: gl.tensor,
    table_stride: gl.tensor,
    jobs: gl.tensor,
    HEAD_STRIDE: gl.constexpr,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    TYPE: gl.constexpr = keys.dtype.element_ty
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    halves = gl.allocate_shared_memory(TYPE, [2, _HALF, HEAD_SIZE], SHARED)
    key_ring = gl.allocate_shared_memory(TYPE, [STAGES, KEYS, HEAD_SIZE], SHARED)
    value_ring = gl.allocate_shared_memory(TYPE, [STAGES, KEYS, HEAD_SIZE], SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), _GROUP_THREADS)
        mbarrier.init(emptied.index(stage), 2)
    await_inputs(OVERLAP)

    ring, work = (key_ring, value_ring, filled, emptied), (tiles, jobs)
    cache = (keys, values, page_table, table_stride)
    heads = (halves, queries, query_stride, out)
    gl.warp_specialize(
        [
            (_attend, (ring, work, heads, gates, sinks, HEAD_STRIDE, SCALE, HEADS, _FIRST)),
            (_attend, (ring, work, heads, gates, sinks, HEAD_STRIDE, SCALE, HEADS, _SECOND)),
            (_fill_ring, (ring, work, cache, HEADS, KV_HEADS, PAGE_SIZE)),
        ],
        [4, 4],  # the warps and registers of all but the first, which has what is left
        [232, 40],
    )


@_jit()
def _job(work: gl.tensor, lap: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """A head and a tile. Tiles get shorter, so every other lap is dealt out backwards."""
    tiles, jobs = work
    programs, own = gl.num_programs(0), gl.program_id(0)
    job = lap * programs + gl.where(lap % 2 == 0, own, programs - 1 - own)
    first_token, count, slot, start = read_row(tiles, gl.minimum(job, jobs - 1) // HEADS)
    return job % HEADS, first_token, gl.where(job < jobs, count, 0), slot, start


@_jit()
def _fill_ring(
    ring: gl.tensor,
    work: gl.tensor,
    cache: gl.tensor,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """A thread copies 16 bytes from each key of one run, so it needs one page's address."""
    key_ring, value_ring, filled, emptied = ring
    keys, values, page_table, table_stride = cache
    STAGES: gl.constexpr = key_ring.shape[0]
    KEYS: gl.constexpr = key_ring.shape[1]
    SIZE: gl.constexpr = key_ring.shape[2]
    RUNS: gl.constexpr = _GROUP_THREADS * 8 // SIZE
    RUN: gl.constexpr = KEYS // RUNS
    BY_RUN: gl.constexpr = gl.BlockedLayout(
        [1, RUN, 8], [RUNS // 4, 1, SIZE // 8], [4, 1, 1], [2, 1, 0]
    )
    runs = gl.arange(0, RUNS, gl.SliceLayout(1, gl.SliceLayout(2, BY_RUN)))[:, None, None] * RUN
    in_run = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(2, BY_RUN)))[None, :, None]
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, BY_RUN)))[None, None, :]
    entry = 0
    for lap in range(gl.cdiv(work[1], gl.num_programs(0))):
        head, _, count, slot, start = _job(work, lap, HEADS)
        pages, kv_head = page_table + slot * table_stride, head // (HEADS // KV_HEADS)
        cells, left = gl.zeros([RUNS, 1, 1], gl.int64, BY_RUN), runs * 0
        for block in range(gl.where(count > 0, gl.cdiv(start + count, KEYS) + 1, 0)):
            stage, earlier, earlier_left = entry % STAGES, cells, left
            positions = block * KEYS + runs
            left = start + count - positions
            page = gl.load(pages + positions // PAGE_SIZE, left > 0, other=0).to(gl.int64)
            cells = (page * KV_HEADS + kv_head) * PAGE_SIZE + positions % PAGE_SIZE
            mbarrier.wait(emptied.index(stage), entry // STAGES % 2 ^ 1)
            offsets = in_run * SIZE + dims
            _copy(key_ring.index(stage), keys + cells * SIZE + offsets, in_run < left)
            _copy(value_ring.index(stage), values + earlier * SIZE + offsets, in_run < earlier_left)
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            entry += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@_jit()
def _copy(block: gl.tensor, sources: gl.tensor, written: gl.tensor) -> None:
    """What was never written arrives as zeros, since a weight of zero would not cancel a NaN."""
    sources, written = gl.broadcast(sources, written)
    sources = gl.max_contiguous(gl.multiple_of(gl.reshape(sources, block.shape), [2, 16]), [1, 8])
    _copy_in(block, sources, gl.max_constancy(gl.reshape(written, block.shape), [1, 8]))


@_jit()
def _meet(GROUP: gl.constexpr) -> None:
    """A barrier for one group. Triton's own have numbers below 8."""
    barrier = gl.to_tensor(8 + GROUP)
    gl.inline_asm_elementwise("bar.sync $1, 128;", "=r,r", [barrier], gl.int32, False, 1)


@_jit()
def _release(ring: gl.tensor, entry: gl.tensor, GROUP: gl.constexpr) -> None:
    _meet(GROUP)  # one thread arrives for all
    mbarrier.arrive(ring[3].index(entry % ring[3].shape[0]))


@_jit()
def _await_entry(ring: gl.tensor, entry: gl.tensor) -> None:
    filled = ring[2]
    mbarrier.wait(filled.index(entry % filled.shape[0]), entry // filled.shape[0] % 2)


@_jit()
def _blocks(ring: gl.tensor, entry: gl.tensor) -> gl.tensor:
    """Its keys, transposed, and its values."""
    stage = entry % ring[0].shape[0]
    return ring[0].index(stage).permute((1, 0)), ring[1].index(stage)


@_jit()
def _softmax(
    scores: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    seen: gl.tensor,
    SCALE: gl.constexpr,
) -> gl.tensor:
    """Query i sees the block's first seen[i] keys, or all if that is None."""
    if seen is not None:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] < seen[:, None], scores, float("-inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
    weights = gl.exp2(scores * SCALE - new_top[:, None])
    fade = gl.exp2(top - new_top)
    return weights, fade, new_top, total * fade + gl.sum(weights, 1)


@_jit()
def _fold_block(
    state: gl.tensor,
    ring: gl.tensor,
    entry: gl.tensor,
    query: gl.tensor,
    seen: gl.tensor,
    SCALE: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    weighted, weights, top, total = state
    SCORES: gl.constexpr = top.type.layout.parent
    key, value = _blocks(ring, entry)
    scores = gl.zeros(weights.shape, gl.float32, SCORES)
    scores = hopper.warpgroup_mma(query, key, scores, use_acc=False, is_async=True)
    summing = hopper.warpgroup_mma(weights, value, weighted, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, deps=[scores])
    following, fade, top, total = _softmax(scores, top, total, seen, SCALE)
    # Without these two in between, the compilers wait for the sum first, and then do the softmax.
    total = gl.inline_asm_elementwise("", "=r,0", [total], gl.float32, False, 1)
    _await_entry(ring, entry + 1)
    weighted, weights = hopper.warpgroup_mma_wait(0, deps=[summing, weights])
    _release(ring, entry, GROUP)
    weighted *= gl.convert_layout(fade, gl.SliceLayout(1, weighted.type.layout))[:, None]
    return weighted, gl.convert_layout(following.to(weights.dtype), weights.type.layout), top, total


@_jit()
def _attend(
    ring: gl.tensor,
    work: gl.tensor,
    heads: gl.tensor,
    gates: gl.tensor,
    sinks: gl.tensor,
    HEAD_STRIDE: gl.constexpr,
    SCALE: gl.constexpr,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = ring[0].shape[1]
    SIZE: gl.constexpr = ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    halves, queries, query_stride, out = heads
    query, entry = halves.index(GROUP), 0
    for lap in range(gl.cdiv(work[1], gl.num_programs(0))):
        head, first_token, count, _, start = _job(work, lap, HEADS)
        if count > 0:
            index = GROUP * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, ROWS))[:, None]
            dims = gl.arange(0, SIZE, gl.SliceLayout(0, ROWS))[None, :]
            own = queries + (first_token + index) * query_stride + head * HEAD_STRIDE + dims
            query.store(gl.load(own, index < count, other=0.0))
            hopper.fence_async_shared()
            _meet(GROUP)

            ends = start + GROUP * _HALF + 1 + gl.arange(0, _HALF, gl.SliceLayout(1, SCORES))
            scores = gl.zeros([_HALF, KEYS], gl.float32, SCORES)
            _await_entry(ring, entry)
            scores = hopper.warpgroup_mma(query, _blocks(ring, entry)[0], scores, use_acc=False)
            _release(ring, entry, GROUP)
            top = gl.full([_HALF], float("-inf"), gl.float32, ends.type.layout)
            weights, _fade, top, total = _softmax(scores, top, gl.zeros_like(top), ends, SCALE)
            weights = gl.convert_layout(weights.to(query.dtype), gl.DotOperandLayout(0, SUMS, 2))
            _await_entry(ring, entry + 1)
            state = (gl.zeros([_HALF, SIZE], gl.float32, SUMS), weights, top, total)
            seen_by_all, blocks = gl.maximum(start // KEYS, 1), gl.cdiv(start + count, KEYS)
            for block in range(1, seen_by_all):
                state = _fold_block(state, ring, entry + block, query, None, SCALE, GROUP)
            for block in range(seen_by_all, blocks):
                seen = ends - block * KEYS
                state = _fold_block(state, ring, entry + block, query, seen, SCALE, GROUP)
            weighted, weights, top, total = state
            entry += blocks
            weighted = hopper.warpgroup_mma(weights, _blocks(ring, entry)[1], weighted)
            _release(ring, entry, GROUP)
            entry += 1

            if sinks is not None:
                total += gl.exp2(sink_scores(sinks, head) - top)
            weighted *= gl.convert_layout(1 / total, gl.SliceLayout(1, SUMS))[:, None]
            rows = GROUP * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, SUMS))[:, None]
            columns = gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))[None, :]
            sources = (first_token + rows) * query_stride + head * HEAD_STRIDE + columns
            result = scaled_and_gated(weighted, None, gates, sources, rows < count)
            targets = out + ((first_token + rows) * HEADS + head) * SIZE + columns
            gl.store(targets, result.to(query.dtype), rows < count)

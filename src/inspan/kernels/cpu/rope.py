"""Rotary position embedding and the cache write. `kernels.attention.rope` has the contract."""

from torch import Tensor, float32, int32

from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.attention.rope import Rope
from inspan.kernels.cpu.library import FORMATS, Library, address


class RopeAndCache:
    def __init__(self, library: Library) -> None:
        self._run = library.function("rope_and_cache", pointers=11, integers=10, floats=4)

    def __call__(
        self, qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rope: Rope, cache: LayerCache
    ) -> Tensor:
        _, kv_heads, page_size, head_size = cache.keys.shape
        tokens, width = qkv.shape
        query_stride, stored = (1 + rope.gated) * head_size, cache.keys.dtype
        heads = (width - 2 * kv_heads * head_size) // query_stride
        queries = qkv.new_empty(tokens, heads, head_size)
        norm = rope.query_norm or rope.key_norm
        gains = norm.weight.dtype if norm else float32
        self._run(
            address(qkv, float32),
            address(queries, float32),
            address(positions, int32),
            address(slot_mapping, int32),
            address(rope.table, float32),
            None if rope.query_scales is None else address(rope.query_scales, float32),
            None if rope.axes is None else address(rope.axes, int32),
            address(rope.query_norm.weight, gains) if rope.query_norm else None,
            address(rope.key_norm.weight, gains) if rope.key_norm else None,
            address(cache.keys, stored),
            address(cache.values, stored),
            tokens,
            heads,
            kv_heads,
            head_size,
            page_size,
            rope.table.shape[1] // 2,
            1 if rope.axes is None else positions.numel() // tokens,
            query_stride,
            FORMATS[gains],
            FORMATS[stored],
            norm.eps if norm else 0.0,
            norm.plus_one if norm else 0.0,
            1 / cache.key_scale,
            1 / cache.value_scale,
        )
        return queries

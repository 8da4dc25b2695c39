"""The C kernels that need only their arguments. Each one's Triton twin has the contract."""

import torch
from torch import Tensor, float32, int32

from inspan.core.model.speculation import Lookup
from inspan.core.protocol.step import NAN_TOKEN
from inspan.kernels.attention.paged_cache import LayerCache
from inspan.kernels.attention.rope import Rope, written_shape
from inspan.kernels.cpu.library import FORMATS, Library, address
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.norm import Norm
from inspan.kernels.sampling.lookup import TokenPages
from inspan.kernels.sampling.sample import Draws, Picks
from inspan.kernels.step import SlotState, Step


class RopeAndCache:
    def __init__(self, library: Library) -> None:
        self._run = library.function("rope_and_cache", pointers=11, integers=11, floats=4)

    def __call__(
        self, qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rope: Rope, cache: LayerCache
    ) -> Tensor:
        kv_heads, page_size, head_size = written_shape(rope, cache)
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
            rope.norms_values,
            FORMATS[gains],
            FORMATS[stored],
            norm.eps if norm else 0.0,
            norm.plus_one if norm else 0.0,
            1 / cache.key_scale,
            1 / cache.value_scale,
        )
        return queries


class NormAndAdd:
    def __init__(self, library: Library) -> None:
        self._run = library.function("norm_and_add", pointers=3, integers=3, floats=2)

    def __call__(self, residual: Tensor, delta: Tensor, norm: Norm) -> None:
        stored = norm.weight.dtype
        self._run(
            address(residual, float32),
            address(delta.sum(0) if delta.ndim == 3 else delta, float32),
            address(norm.weight, stored),
            *residual.shape,
            FORMATS[stored],
            norm.eps,
            norm.plus_one,
        )


class DeltaNet:
    def __init__(self, library: Library) -> None:
        self._run = library.function("delta_net", pointers=11, integers=10, floats=1)

    def __call__(
        self, inputs: Tensor, weights: DeltaWeights, state: LayerState, layout: StateLayout
    ) -> Tensor:
        out = inputs.new_zeros(len(inputs), weights.value_heads * weights.value_size)
        small = weights.filters, weights.log_rates, weights.decay_bias, weights.gain
        tensors = [address(tensor, float32) for tensor in (inputs, *small, *state, out)]
        for rows, kept in (layout.decoding, address(layout.kept, int32)), (layout.prompts, None):
            if not len(rows):
                continue
            self._run(
                *tensors,
                *(address(rows, int32), kept),
                *(len(rows), len(inputs), len(weights.filters), *state.records.shape[2:]),
                *(weights.key_heads, weights.value_heads, weights.key_size, weights.value_size),
                *(int(weights.sigmoid_gate), weights.output_eps),
            )
        return out


class Sample:
    def __init__(self, library: Library) -> None:
        self._run = library.function("sample", pointers=6, integers=4)

    def __call__(self, logits: Tensor, draws: Draws, first: int = 0) -> Picks:
        rows, vocab = logits.shape
        picks = Picks(torch.empty(rows, dtype=int32), torch.empty(rows))
        inputs = address(logits, float32), *(address(part, int32) for part in draws)
        self._run(*inputs, *(part.data_ptr() for part in picks), rows, vocab, first, NAN_TOKEN)
        return picks


class LookUp:
    def __init__(self, library: Library) -> None:
        self._run = library.function("look_up", pointers=8, integers=6)

    def __call__(
        self, step: Step, past: TokenPages, state: SlotState, lengths: Lookup, out: Tensor
    ) -> None:
        tensors = step.rows, step.row_draws, step.tokens, *past, *state[:2], out
        widths = (one.shape[1] for one in (past.page_table, past.pages, state.next_tokens))
        addresses = (address(one, int32) for one in tensors)
        self._run(*addresses, len(step.rows), *widths, lengths.least, lengths.most)

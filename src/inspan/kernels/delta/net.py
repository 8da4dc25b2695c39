"""All that a delta net does between its two projections."""

from itertools import zip_longest

import torch
from torch import Tensor

from inspan.kernels.delta import convolution, gated_norm, rule
from inspan.kernels.delta.decode import decode
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights


def reference(
    inputs: Tensor, weights: DeltaWeights, state: LayerState, layout: StateLayout
) -> Tensor:
    """From [tokens, inputs] to [tokens, values]. Each row's cell moves on, as `LayerState` says."""
    out = inputs.new_zeros(len(inputs), weights.value_heads * weights.value_size)
    rows = layout.decoding.tolist() + layout.prompts.tolist()
    for (first, count, cell, start), kept in zip_longest(rows, layout.kept.tolist()):
        if not count:
            continue
        own = inputs[tokens := slice(first, first + count)]
        mixed = convolution.reference(own, weights, state.recent[cell], start)
        memory, records = state.memory[cell], state.records[cell]
        rule.replay_reference(records[:, : kept or 0], memory)
        sure = count if kept is None else 1
        heads = rule.reference(mixed[:sure], own[:sure], weights, memory)
        if sure < count:
            drafted = rule.reference(mixed[sure:], own[sure:], weights, memory, records)
            heads = torch.cat([heads, drafted])
        out[tokens] = gated_norm.reference(heads, own, weights)
    return out


def delta_net(
    inputs: Tensor, weights: DeltaWeights, state: LayerState, layout: StateLayout
) -> Tensor:
    out = inputs.new_empty(len(inputs), weights.value_heads * weights.value_size)
    if len(layout.decoding):
        decode(inputs, weights, state, layout, out)
    if len(layout.prompts):
        mixed = convolution.convolve(inputs, weights, state.recent, layout)
        rule.apply_rule(mixed, inputs, weights, state.memory, layout, out)
        gated_norm.norm_and_gate(out, inputs, weights, layout)
    return out

"""All that a delta net does between its two projections."""

from torch import Tensor

from inspan.kernels.delta import convolution, gated_norm, rule
from inspan.kernels.delta.decode import decode
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.recurrent_state import LayerState, StateLayout


def reference(
    inputs: Tensor, weights: DeltaWeights, state: LayerState, layout: StateLayout
) -> Tensor:
    """From [tokens, inputs] to [tokens, values]. Each row's cell moves on past its tokens."""
    out = inputs.new_zeros(len(inputs), weights.value_heads * weights.value_size)
    for first, count, cell, start in layout.decoding.tolist() + layout.prompts.tolist():
        if not count:
            continue
        own = inputs[tokens := slice(first, first + count)]
        mixed = convolution.reference(own, weights, state.recent[cell], start)
        heads = rule.reference(mixed, own, weights, state.memory[cell])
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

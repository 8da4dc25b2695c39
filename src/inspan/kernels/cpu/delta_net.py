"""The gated delta net. `kernels.delta.net` has the contract."""

from torch import Tensor, float32, int32

from inspan.kernels.cpu.library import Library, address
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights


class DeltaNet:
    def __init__(self, library: Library) -> None:
        self._run = library.function("delta_net", pointers=11, integers=9, floats=1)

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
                weights.output_eps,
            )
        return out

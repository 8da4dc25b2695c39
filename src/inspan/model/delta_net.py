"""The gated delta net block."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import DeltaNetSpec, ModelSpec
from inspan.core.protocol.pools import State
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.sharding import Cut
from inspan.model.weights import Weights, planes_of


class DeltaNet(CachingBlock):
    layout_key = StateLayout

    def __init__(
        self, model: ModelSpec, spec: DeltaNetSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden = model.hidden_size
        key_heads, value_heads = weights.shard.delta_heads(spec)
        keys, values = key_heads.times(spec.key_size), value_heads.times(spec.value_size)
        # Queries, keys and values are stored as one tensor, and so are their filters.
        whole = 2 * keys.whole + values.whole
        channels = {
            "query": keys.within(whole, 0),
            "key": keys.within(whole, keys.whole),
            "value": values.within(whole, 2 * keys.whole),
        }
        inputs = {f"delta_{name}": cut for name, cut in channels.items()} | {"output_gate": values}
        gates = {"write_gate": value_heads, "decay_gate": value_heads}
        per_key = spec.value_heads // spec.key_heads
        fused: dict[str, list[int]] = {}  # the rows that a key head has of each projection
        if spec.fused_inputs:
            fused["delta_inputs"] = [spec.key_size] * 2 + [per_key * spec.value_size] * 2
            inputs = {"delta_inputs": key_heads.times(sum(fused["delta_inputs"]))}
        if spec.fused_gates:
            fused["delta_gates"] = [per_key] * 2
            gates = {"delta_gates": value_heads.times(2)}
        matrices = weights.matrices(inputs | gates, hidden)
        if fused and key_heads.size:
            _sort_by_projection(weights, matrices, inputs | gates, fused)
        filters = {f"{name}_filter": cut for name, cut in channels.items()}
        exact = replace(weights, dtype=torch.float32)

        self._kernels = kernels
        self._norm = load_norm(model, weights, "mixer_norm")
        projection = weights.projection(inputs | gates, hidden)
        self._input = ColumnParallel(kernels, *matrices, projection=projection)
        self._output = RowParallel(kernels, weights, "delta_output", values, hidden, False)
        self._weights = DeltaWeights(
            key_heads.size,
            spec.key_size,
            exact.stacked(filters, spec.taps).T.contiguous(),
            exact.stacked({"log_rates": value_heads}),
            exact.stacked({"decay_bias": value_heads}),
            exact.stacked({"delta_norm": spec.value_size}),
            model.norm_eps,
            spec.sigmoid_gate,
        )

    def pool(self, form: CacheFormat) -> PoolSpec:
        shapes = self._weights.state_shapes(form.drafts)
        return PoolSpec(State(), tuple(TensorSpec(shape, torch.float32) for shape in shapes))

    def bind(self, tensors: list[Tensor]) -> None:
        self._state = LayerState(*tensors)

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> StateLayout:
        return self._kernels.plan_states(step, page_table)

    def __call__(self, stream: Residual, step: Step) -> None:
        if self._weights.key_heads:
            inputs, layout = self._input(stream, self._norm), step.layouts[self.layout_key]
            mixed = self._kernels.delta_net(inputs, self._weights, self._state, layout)
        else:
            mixed = stream.settled()[:, :0]
        self._output(mixed, stream)


def _sort_by_projection(
    weights: Weights, matrices: list[Matrix], parts: dict[str, Cut], fused: dict[str, list[int]]
) -> None:
    """In place, from one key head after another. A packed row takes its scales along.

    A matrix in host memory may have outlasted a sleep that its neighbour on the card has not.
    """
    remaining = iter(parts.items())
    for matrix in matrices:
        start = 0
        while start < len(matrix):
            part, rows = next(remaining)
            if (sizes := fused.get(part)) and weights.is_loading(matrix):
                for plane in planes_of(matrix[start : start + rows.size]):
                    projections = torch.unflatten(plane, 0, (-1, sum(sizes))).split(sizes, 1)
                    plane.copy_(torch.cat([one.flatten(0, 1) for one in projections]))
            start += rows.size

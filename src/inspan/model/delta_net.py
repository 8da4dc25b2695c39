"""The gated delta net block."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import DeltaNetSpec, ModelSpec
from inspan.core.protocol.pools import State
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights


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
        inputs = {f"delta_{name}": cut for name, cut in channels.items()}
        inputs |= {"output_gate": values, "write_gate": value_heads, "decay_gate": value_heads}
        filters = {f"{name}_filter": cut for name, cut in channels.items()}
        exact = replace(weights, dtype=torch.float32)

        self._kernels = kernels
        self._norm = load_norm(model, weights, "mixer_norm")
        self._input = ColumnParallel.load(kernels, weights, inputs, hidden, False)
        self._output = RowParallel(kernels, weights, "delta_output", values, hidden, False)
        self._weights = DeltaWeights(
            key_heads.size,
            spec.key_size,
            exact.stacked(filters, spec.taps).T.contiguous(),
            exact.stacked({"log_rates": value_heads}),
            exact.stacked({"decay_bias": value_heads}),
            exact.stacked({"delta_norm": spec.value_size}),
            model.norm_eps,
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

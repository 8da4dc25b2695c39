"""The Mamba-2 block."""

from dataclasses import replace

import torch
from torch import Tensor

from inspan.core.model.spec import MambaSpec, ModelSpec
from inspan.core.protocol.pools import State
from inspan.kernels.delta.recurrent_state import StateLayout
from inspan.kernels.mamba.weights import MambaState, MambaWeights
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import ColumnParallel, RowParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.sharding import Cut
from inspan.model.weights import Weights


class Mamba(CachingBlock):
    layout_key = StateLayout

    def __init__(
        self, model: ModelSpec, spec: MambaSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden = model.hidden_size
        groups, heads = weights.shard.mamba_heads(spec)
        keys, values = groups.times(spec.state_size), heads.times(spec.head_size)
        order = "query", "key", "value"  # the kernels'. One tensor holds them the other way round
        channels = {"value": values, "key": keys, "query": keys}
        stored = _in_one_tensor({"gate": values} | channels | {"step": heads})
        inputs = {f"mamba_{name}": stored[name] for name in (*order, "gate", "step")}
        filters = {f"{name}_filter": _in_one_tensor(channels)[name] for name in order}
        exact = replace(weights, dtype=torch.float32)
        taps = exact.stacked(filters, spec.taps).T.contiguous()

        self._kernels = kernels
        self._norm = load_norm(model, weights, "mixer_norm")
        self._input = ColumnParallel.load(kernels, weights, inputs, hidden, bias=False)
        self._output = RowParallel(kernels, weights, "mamba_output", values, hidden, False)
        self._weights = MambaWeights(
            groups.size,
            spec.state_size,
            taps,
            exact.stacked(filters, kind="bias") if spec.filter_bias else torch.zeros_like(taps[0]),
            exact.stacked({"log_rates": heads}),
            exact.stacked({"step_bias": heads}),
            exact.stacked({"skip": heads}),
            exact.stacked({"mamba_norm": values}),
            model.norm_eps,
        )

    def pool(self, form: CacheFormat) -> PoolSpec:
        shapes = self._weights.state_shapes(form.drafts)
        return PoolSpec(State(), tuple(TensorSpec(shape, torch.float32) for shape in shapes))

    def bind(self, tensors: list[Tensor]) -> None:
        self._state = MambaState(*tensors)

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> StateLayout:
        return self._kernels.plan_states(step, page_table)

    def __call__(self, stream: Residual, step: Step) -> None:
        if self._weights.key_heads:
            inputs, layout = self._input(stream, self._norm), step.layouts[self.layout_key]
            mixed = self._kernels.mamba(inputs, self._weights, self._state, layout)
        else:
            mixed = stream.settled()[:, :0]
        self._output(mixed, stream)


def _in_one_tensor(parts: dict[str, Cut]) -> dict[str, Cut]:
    """The same rows, where the parts lie one after the other."""
    whole, start, placed = sum(cut.whole for cut in parts.values()), 0, {}
    for name, cut in parts.items():
        placed[name] = cut.within(whole, start)
        start += cut.whole
    return placed

"""The feed-forward block that sends each token to a few of many experts."""

from dataclasses import replace

import torch

from inspan.core.model.spec import ExpertsSpec, ModelSpec
from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.linear import ColumnParallel
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class MoE:
    """Every rank routes every token, and makes its own part of the sum."""

    def __init__(
        self, model: ModelSpec, spec: ExpertsSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden = model.hidden_size
        held, width = weights.shard.experts(spec)
        self._kernels = kernels
        self._leads = weights.shard.leads
        self._norm = load_norm(model, weights, "feed_forward_norm")
        has_gate = spec.shared_width and spec.shared_gated
        scores = {"router": spec.count} | ({"shared_router": 1} if has_gate else {})
        # Trained score biases differ from each other by less than 16 bits can tell.
        exact = replace(weights, dtype=torch.float32)
        self._widens = spec.sigmoid
        router = exact if self._widens else weights
        self._router = router.stacked(scores, hidden)
        self._router_bias = router.stacked(scores, kind="bias") if spec.bias else None
        routing = Routing(
            spec.active,
            spec.renormalise,
            held.start,
            held.size,
            spec.sigmoid,
            exact.stacked({"score_bias": spec.count}) if spec.score_bias else None,
            spec.groups,
            spec.active_groups,
            spec.scale,
        )

        inner, firsts = spec.latent_size or hidden, ["up"] if spec.plain else ["gate", "up"]
        gate_up, down = {f"expert_{part}": width for part in firsts}, {"expert_down": inner}
        adds_bias = spec.bias and width.start == 0 < width.stop  # once for each expert
        self._experts = Experts(
            weights.by_expert(held, gate_up, inner),
            weights.by_expert(held, down, width),
            routing,
            weights.biases_by_expert(held, gate_up) if spec.bias else None,
            weights.biases_by_expert(held, down) if adds_bias else None,
            spec.activation,
            spec.shared_gated,
            gated=not spec.plain,
        )
        self._latent = None
        if spec.latent_size:
            self._latent = (
                weights.matrix("into_latent", inner, hidden),
                weights.matrix("out_of_latent", hidden, inner),
            )
        self._shared = None
        if spec.shared_width:
            width = weights.shard.width(spec.shared_width)
            parts = {f"shared_{part}": width for part in firsts}
            self._shared = (
                ColumnParallel.load(kernels, weights, parts, hidden, bias=False),
                weights.matrix("shared_down", hidden, width),
                weights.projection({"shared_down": hidden}, width),
            )

    def __call__(self, stream: Residual, step: Step) -> None:
        kernels = self._kernels
        stream.narrow()
        x = stream.normed(self._norm, kernels)
        project = kernels.fused_product if len(x) <= kernels.fused_rows else kernels.product
        logits = project(x.float() if self._widens else x, self._router, self._router_bias)
        shared = None
        if self._shared:
            gate_up, down, projection = self._shared
            inner = gate_up(stream, self._norm, self._experts.gated, self._experts.activation)
            shared = project(inner, down, None)
            if stream.adapters and (factors := projection.low_rank):
                kernels.add_low_rank(inner, shared, factors, stream.adapters, False, None)
        add_to = stream.total if self._leads else None
        if self._latent:
            into, out_of = self._latent
            x = project(x, into, None)
            mixed = kernels.mix_experts(x, logits, self._experts, step.slots, None, None)
            own = project(mixed, out_of, None)
            for term in (shared, add_to):
                own = own if term is None else own.add_(term)
        else:
            own = kernels.mix_experts(x, logits, self._experts, step.slots, add_to, shared)
        stream.total = stream.over_ranks(own)

"""The feed-forward block that has both a plain part and experts, as Gemma 4's does."""

import torch

from inspan.core.model.spec import ExpertsBesideMlpSpec, ModelSpec
from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.linear import ColumnParallel, RowParallel, project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class ExpertsBesideMlp:
    """Each part's norm needs its whole output, so ranks make two sums."""

    def __init__(
        self, model: ModelSpec, spec: ExpertsBesideMlpSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden, width = model.hidden_size, weights.shard.width(spec.mlp.width)
        self._kernels = kernels
        self._activation = spec.mlp.activation
        self._mlp_norm = load_norm(model, weights, "feed_forward_norm")
        self._up = ColumnParallel.load(
            kernels, weights, {"gate": width, "up": width}, hidden, spec.mlp.bias
        )
        post_norm = load_norm(model, weights, "mlp_post_norm")
        self._down = RowParallel(kernels, weights, "down", width, hidden, spec.mlp.bias, post_norm)

        norm = load_norm(model, weights, "router_norm")
        if not norm.weight.is_meta:  # where arithmetic imports torch's compiler
            norm = norm._replace(weight=norm.weight.float() * hidden**-0.5)
        self._router_norm = norm
        self._router = weights.stacked({"router": spec.experts.count}, hidden)
        held, width = weights.shard.experts(spec.experts)
        self._experts_norm = load_norm(model, weights, "experts_norm")
        self._experts = Experts(
            weights.by_expert(held, {"expert_gate": width, "expert_up": width}, hidden),
            weights.by_expert(held, {"expert_down": hidden}, width),
            Routing(spec.experts.active, spec.experts.renormalise, held.start, held.size),
            activation=spec.experts.activation,
            scales=weights.stacked({"expert_scales": held}),
        )
        self._experts_post_norm = load_norm(model, weights, "experts_post_norm")
        self._post_norm = load_norm(model, weights, "feed_forward_post_norm")

    def __call__(self, stream: Residual, step: Step) -> None:
        kernels = self._kernels
        both = Residual(torch.zeros_like(stream.total), stream.links, adapters=stream.adapters)
        self._down(self._up(stream, self._mlp_norm, True, self._activation), both)
        logits = project(kernels, stream.normed(self._router_norm, kernels), self._router)
        x = stream.normed(self._experts_norm, kernels)
        own = kernels.mix_experts(x, logits, self._experts, step.slots, None, None)
        kernels.norm_and_add(both.total, stream.over_ranks(own), self._experts_post_norm)
        kernels.norm_and_add(stream.total, both.total, self._post_norm)

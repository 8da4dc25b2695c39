"""The feed-forward block that sends each token to a few of many experts."""

from inspan.core.spec import ExpertsSpec, ModelSpec
from inspan.kernels.expert_routing import Routing
from inspan.kernels.experts import Experts
from inspan.kernels.norm import Norm
from inspan.kernels.suite import Kernels
from inspan.model.residual import Residual
from inspan.model.weights import Weights


class Mixture:
    """Every rank routes every token, and makes its own part of the sum."""

    def __init__(
        self, model: ModelSpec, spec: ExpertsSpec, kernels: Kernels, weights: Weights
    ) -> None:
        hidden = model.hidden_size
        held, width = weights.shard.experts(spec)
        self._kernels = kernels
        self._leads = weights.shard.leads
        self._norm = Norm(weights.stacked({"feed_forward_norm": hidden}), model.norm_eps)
        self._router = weights.stacked({"router": spec.count}, hidden)
        self._experts = Experts(
            weights.by_expert(held, {"expert_gate": width, "expert_up": width}, hidden),
            weights.by_expert(held, {"expert_down": hidden}, width),
            Routing(spec.active, spec.renormalise, held.start, held.size),
        )

    def __call__(self, stream: Residual) -> None:
        kernels = self._kernels
        x = stream.normed(self._norm, kernels)
        project = kernels.fused_product if len(x) <= kernels.fused_rows else kernels.product
        logits = project(x, self._router, None)
        add_to = stream.total if self._leads else None
        own = kernels.mix_experts(x, logits, self._experts, stream.places, add_to)
        stream.total = stream.over_ranks(own)

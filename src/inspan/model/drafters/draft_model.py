"""A small model with the target's tokens, which runs ahead of it."""

from dataclasses import asdict, dataclass, replace

from torch import Tensor

from inspan.core.model.spec import ModelSpec
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.decoder import Decoder
from inspan.model.drafters.base import Drafter, Pick, Seen
from inspan.model.sharding import Cut, Shard
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


@dataclass(frozen=True)
class _BesideTarget(Shard):
    """Ranks split its tokens where they split the target's, whose table may have more padding."""

    target_size: int = 0

    def vocabulary(self, size: int) -> Cut:
        return super().vocabulary(self.target_size)._replace(whole=size)


class SmallModel(Drafter):
    def __init__(
        self, spec: ModelSpec, target: Decoder, kernels: Kernels, weights: Weights, length: int
    ) -> None:
        shard = _BesideTarget(**asdict(weights.shard), target_size=target.spec.vocab_size)
        weights = replace(weights, shard=shard)
        self._decoder = Decoder(spec, kernels, weights, length, target.activation_dtype)
        self.caching = self._decoder.caching

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        """An image reaches it only as placeholders."""
        own = replace(step, image_features=None)
        self._decoder.run_layers(own, links, None, step.draw_tokens)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        return pick(self._decoder.logits(self._decoder.run_layers(step, links, None, None)))

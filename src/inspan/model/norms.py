"""Loading a norm of the model's kind."""

from inspan.core.model.spec import ModelSpec
from inspan.kernels.norm import Norm
from inspan.model.weights import Weights


def load_norm(model: ModelSpec, weights: Weights, part: str, size: int | None = None) -> Norm:
    rows = {part: size or model.hidden_size}
    bias = weights.stacked(rows, kind="bias") if model.norm == "layer" else None
    return Norm(weights.stacked(rows), model.norm_eps, model.norm == "rms_plus_one", bias)


def load_post_norm(model: ModelSpec, weights: Weights, part: str) -> Norm | None:
    return load_norm(model, weights, part) if model.post_norms else None

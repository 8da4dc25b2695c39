"""The language model inside a checkpoint that also takes images."""

from inspan.checkpoint.config import Config
from inspan.checkpoint.tensors import Tensors
from inspan.families.common import read_dtype

# These vary by family, and between what transformers saves and what it holds in memory.
_PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.lm_head.": "lm_head.",
    **{own: own for own in ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")},
    **{own: own for own in ("model.embed_tokens_per_layer.", "model.per_layer_")},
}


def text_config(config: Config) -> Config:
    """Under the whole model's type."""
    text = config.section("text_config") or Config(config.path, config.get("text_config", dict))
    return text.changed(model_type=config.get("model_type", str)).with_defaults(
        dtype=text.get("torch_dtype", str, read_dtype(config))
    )


def text_tensors(tensors: Tensors) -> Tensors:
    """Named as in the text-only class, and without the vision tower."""
    return {
        own + name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        for prefix, own in _PREFIXES.items()
        if name.startswith(prefix)
    }

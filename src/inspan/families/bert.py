"""BERT, RoBERTa and XLM-RoBERTa: encoders, whose norms come after each block."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.pooling import DenseSpec
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family, require, unsupported
from inspan.families.learned_positions import decoder_with_learned_positions

WEIGHT_NAMES = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "query": "encoder.layer.{layer}.attention.self.query",
    "key": "encoder.layer.{layer}.attention.self.key",
    "value": "encoder.layer.{layer}.attention.self.value",
    "attention_output": "encoder.layer.{layer}.attention.output.dense",
    "mixer_norm": "encoder.layer.{layer}.attention.output.LayerNorm",
    "up": "encoder.layer.{layer}.intermediate.dense",
    "down": "encoder.layer.{layer}.output.dense",
    "feed_forward_norm": "encoder.layer.{layer}.output.LayerNorm",
}
_BERT_POOLER = "pooler.dense"
_NEVER_USED = ("cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


def read_spec(config: Config, skips_padding: bool) -> ModelSpec:
    """With `skips_padding`, as in RoBERTa, positions count on from the padding token's id."""
    require(config, is_decoder=False, add_cross_attention=False)
    if (kind := config.get("position_embedding_type", str, "absolute")) != "absolute":
        raise unsupported(f"an encoder with position_embedding_type set to {kind!r}")
    first = config.get("pad_token_id", int, 1) + 1 if skips_padding else 0
    spec = decoder_with_learned_positions(
        config.changed(activation_function=config.get("hidden_act", str, "gelu")),
        width=config.get("intermediate_size", Size),
        norm_eps=config.get("layer_norm_eps", Positive, 1e-12),
        first_position=first,
    )
    if not 0 <= first < spec.max_length:
        raise damaged(config.path, "has a pad_token_id outside its table of positions")
    return replace(
        spec,
        max_length=spec.max_length - first,
        tied_embeddings=False,
        is_encoder=True,
        token_types=config.get("type_vocab_size", Size, 2),
    )


def classifier(spec: ModelSpec, labels: int) -> tuple[DenseSpec, DenseSpec]:
    """What reads the first token in a model for sequence classification."""
    is_bert = spec.family == "bert"
    inner, outer = (
        (_BERT_POOLER, "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return DenseSpec(inner, spec.hidden_size, activation="tanh"), DenseSpec(outer, labels)


def arrange(tensors: Tensors) -> Tensors:
    """A model with a head has a prefix, and the first checkpoints have TensorFlow's names."""
    return {
        name.removeprefix("bert.")
        .removeprefix("roberta.")
        .replace(".gamma", ".weight")
        .replace(".beta", ".bias"): tensor
        for name, tensor in tensors.items()
    }


def _spare_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    used = {layer.name for layer in spec.pooling.layers} if spec.pooling else ()
    return _NEVER_USED if _BERT_POOLER in used else (*_NEVER_USED, _BERT_POOLER)


def _family(model_type: str, architecture: str) -> Family:
    read: Callable[[Config], ModelSpec] = partial(read_spec, skips_padding=model_type != "bert")
    return Family(
        model_type, architecture, read, WEIGHT_NAMES, arrange, spare_prefixes=_spare_prefixes
    )


FAMILIES = [
    _family("bert", "BertModel"),
    _family("roberta", "RobertaModel"),
    _family("xlm-roberta", "XLMRobertaModel"),
]

"""The text part of Mistral Small 3.1, Ministral 3 and Devstral Small 2."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.tensors import Tensors
from inspan.core.spec import ModelSpec
from inspan.families import ministral3, mistral
from inspan.families.common import LLAMA_WEIGHT_NAMES, Family, unsupported
from inspan.families.text_part import text_config, text_tensors

_TEXT_FAMILIES = {"mistral": mistral.FAMILY, "ministral3": ministral3.FAMILY}


def read_spec(config: Config) -> ModelSpec:
    text = text_config(config)
    text_type = (config.section("text_config") or text).get("model_type", str, "mistral")
    if text_type not in _TEXT_FAMILIES:
        raise unsupported(f"Mistral 3 with the text model {text_type!r}")
    spec = _TEXT_FAMILIES[text_type].read_spec(text)
    is_tied = spec.tied_embeddings and config.get("tie_word_embeddings", bool, True)
    return replace(spec, tied_embeddings=is_tied)


def arrange(tensors: Tensors) -> Tensors:
    """The outer config says "tied" by default, even of models that have a head. The files tell."""
    text = text_tensors(tensors)
    if embedding := text.get("model.embed_tokens.weight"):
        text.setdefault("lm_head.weight", embedding)
    return text


FAMILY = Family(
    "mistral3", "Mistral3ForConditionalGeneration", read_spec, LLAMA_WEIGHT_NAMES, arrange
)

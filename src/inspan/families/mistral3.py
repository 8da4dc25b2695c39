"""Mistral Small 3.1, Ministral 3 and Devstral Small 2: a text model, and Pixtral's tower."""

import math

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.core.model.vision import VisionSpec
from inspan.families import ministral3, mistral, towers
from inspan.families.common import Family, unsupported
from inspan.families.dense import LLAMA_WEIGHT_NAMES
from inspan.families.text_part import text_config, text_tensors

_LAYER = "vision.transformer.layers.{layer}"
WEIGHT_NAMES = {
    **LLAMA_WEIGHT_NAMES,
    "vision_patches": "vision.patch_conv",
    "vision_first_norm": "vision.ln_pre",
    "vision_mixer_norm": f"{_LAYER}.attention_norm",
    "vision_query": f"{_LAYER}.attention.q_proj",
    "vision_key": f"{_LAYER}.attention.k_proj",
    "vision_value": f"{_LAYER}.attention.v_proj",
    "vision_attention_output": f"{_LAYER}.attention.o_proj",
    "vision_feed_forward_norm": f"{_LAYER}.ffn_norm",
    "vision_gate": f"{_LAYER}.feed_forward.gate_proj",
    "vision_up": f"{_LAYER}.feed_forward.up_proj",
    "vision_down": f"{_LAYER}.feed_forward.down_proj",
    "projector_norm": "vision.norm",
    "projector_merger": "vision.patch_merger.merging_layer",
    "projector_inner": "vision.linear_1",
    "projector_output": "vision.linear_2",
}
_TOWER_DEFAULTS = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "image_size": 1024,
    "patch_size": 16,
    "layer_norm_eps": 1e-5,
}
_TEXT_FAMILIES = {"mistral": mistral.FAMILY, "ministral3": ministral3.FAMILY}


def read_spec(config: Config) -> ModelSpec:
    text = text_config(config)
    text_type = (config.section("text_config") or text).get("model_type", str, "mistral")
    if text_type not in _TEXT_FAMILIES:
        raise unsupported(f"Mistral 3 with the text model {text_type!r}")
    spec = _TEXT_FAMILIES[text_type].read_spec(text)
    is_tied = spec.tied_embeddings and config.get("tie_word_embeddings", bool, True)
    vision = _read_vision(config) if config.has("vision_config") else None
    return replace(spec, tied_embeddings=is_tied, vision=vision)


def _read_vision(config: Config) -> VisionSpec:
    if config.get("vision_feature_layer", int | list[int], -1) not in (-1, [-1]):
        raise unsupported("features from inside a vision tower", towers.TEXT_ONLY)
    tower = towers.tower_config(config, **_TOWER_DEFAULTS)
    side, merge = towers.read_side(tower), config.get("spatial_merge_size", Size, 2)
    return towers.read_tower(
        tower,
        kind="pixtral",
        side=side,
        merge=merge,
        most_tokens=math.ceil(side / merge) ** 2,
        image_token=config.get("image_token_index", Size, config.get("image_token_id", Size, 10)),
        rope_theta=towers.read_tower_theta(tower),
        projector_activation=towers.read_tower_activation(config, "projector_hidden_act"),
        projector_bias=config.get("multimodal_projector_bias", bool, False),
    )


def arrange(tensors: Tensors) -> Tensors:
    """The outer config says "tied" by default, even of models that have a head. The files tell."""
    text = text_tensors(tensors)
    if embedding := text.get("model.embed_tokens.weight"):
        text.setdefault("lm_head.weight", embedding)
    return text | towers.tower_tensors(tensors)


FAMILY = Family("mistral3", "Mistral3ForConditionalGeneration", read_spec, WEIGHT_NAMES, arrange)

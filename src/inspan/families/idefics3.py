"""SmolVLM and Idefics3: Llama, and a SigLIP tower that takes a picture tile by tile."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.core.model.vision import VisionSpec
from inspan.families import llama, towers
from inspan.families.common import Family, unsupported
from inspan.families.dense import LLAMA_WEIGHT_NAMES
from inspan.families.text_part import text_config, text_tensors

WEIGHT_NAMES = {
    **LLAMA_WEIGHT_NAMES,
    **towers.SIGLIP_WEIGHT_NAMES,
    "projector_output": "vision.modality_projection.proj",
}
_TEXT_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_TOWER_DEFAULTS = {
    **towers.SIGLIP_DEFAULTS,
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "patch_size": 32,
}


def read_spec(config: Config) -> ModelSpec:
    text_type = config.get("text_config", dict).get("model_type", "llama")
    if text_type != "llama":
        raise unsupported(f"Idefics3 with the text model {text_type!r}")
    return replace(
        llama.read_spec(text_config(config).with_defaults(**_TEXT_DEFAULTS)),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        vision=_read_vision(config) if config.has("vision_config") else None,
    )


def _read_vision(config: Config) -> VisionSpec:
    tower = towers.tower_config(config, **_TOWER_DEFAULTS)
    merge = config.get("scale_factor", Size, 2)
    side = towers.read_side(tower, merge)
    return towers.read_tower(
        tower,
        kind="idefics3",
        side=side,
        merge=merge,
        most_tokens=(side // merge) ** 2,
        image_token=config.get("image_token_id", Size, 128257),
    )


def arrange(tensors: Tensors) -> Tensors:
    return text_tensors(tensors) | towers.tower_tensors(tensors)


FAMILY = Family("idefics3", "Idefics3ForConditionalGeneration", read_spec, WEIGHT_NAMES, arrange)

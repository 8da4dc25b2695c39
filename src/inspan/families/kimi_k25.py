"""Kimi K2.5 and later: DeepSeek V3 under a text config. Its tower does not run."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.families import deepseek_v3, routed
from inspan.families.common import Family
from inspan.families.text_part import text_config, text_tensors

# For images, training and transformers' own `generate`.
_IDLE = """media_placeholder_token_id use_unified_vision_chunk video_placeholder ignore_index
    projection_hidden_size projection_layer_norm_eps length_penalty num_beam_groups
    num_return_sequences typical_p"""


def read_spec(config: Config) -> ModelSpec:
    for key in _IDLE.split():
        config.has(key)
    spec = deepseek_v3.read_spec(text_config(config))
    tied = config.get("tie_word_embeddings", bool, spec.tied_embeddings)
    return replace(spec, tied_embeddings=tied)


def arrange(tensors: Tensors) -> Tensors:
    """When it saves, transformers calls the decoder's layers blocks, as it does the tower's."""
    own = text_tensors(tensors).items()
    return routed.arrange(
        {name.replace("model.blocks.", "model.layers."): one for name, one in own}
    )


FAMILY = Family(
    "kimi_k25",
    "KimiK25ForConditionalGeneration",
    read_spec,
    deepseek_v3.FAMILY.weight_names,
    arrange,
    deepseek_v3.FAMILY.mtp_names,
)

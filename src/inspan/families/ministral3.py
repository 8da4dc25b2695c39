"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import ModelSpec, QueryScale
from inspan.families import mistral
from inspan.families.common import Family
from inspan.families.dense import LLAMA_WEIGHT_NAMES


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, sliding_window=None
    )
    rope = config.section("rope_scaling") or Config(
        config.path, config.get("rope_parameters", dict)
    )
    spec = mistral.read_spec(config)
    if not (growth := rope.get("llama_4_scaling_beta", float, 0.0)):
        return spec
    scale = QueryScale(growth=growth, period=rope.get("original_max_position_embeddings", Size))
    layer = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, query_scale=scale))
    return replace(spec, layers=(layer,) * len(spec.layers))


FAMILY = Family("ministral3", "Ministral3ForCausalLM", read_spec, LLAMA_WEIGHT_NAMES)

"""Llama 2 and 3, and models in their shape such as SmolLM2."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder


def read_spec(config: Config) -> ModelSpec:
    attention_bias = config.get("attention_bias", bool, False)
    return dense_decoder(
        config,
        default_length=2048,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.get("mlp_bias", bool, False),
    )


FAMILY = Family("llama", "LlamaForCausalLM", read_spec, LLAMA_WEIGHT_NAMES)

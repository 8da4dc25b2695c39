"""Qwen2, Qwen2.5 and QwQ: Llama with biases on queries, keys and values."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder


def read_spec(config: Config) -> ModelSpec:
    return dense_decoder(config, default_length=32768, qkv_bias=True)


FAMILY = Family("qwen2", "Qwen2ForCausalLM", read_spec, LLAMA_WEIGHT_NAMES)

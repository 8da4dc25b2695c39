"""Dense Qwen3: Llama with a norm on each head's query and key."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder

WEIGHT_NAMES = {
    **LLAMA_WEIGHT_NAMES,
    "query_norm": "model.layers.{layer}.self_attn.q_norm",
    "key_norm": "model.layers.{layer}.self_attn.k_norm",
}


def read_spec(config: Config) -> ModelSpec:
    attention_bias = config.get("attention_bias", bool, False)
    return dense_decoder(
        config,
        default_length=32768,
        default_head_size=128,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        qk_norm=True,
    )


FAMILY = Family("qwen3", "Qwen3ForCausalLM", read_spec, WEIGHT_NAMES)

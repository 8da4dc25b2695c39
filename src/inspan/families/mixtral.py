"""Mixtral: Mistral with experts in every layer."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family, read_experts
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder

WEIGHT_NAMES = {
    **LLAMA_WEIGHT_NAMES,
    "router": "model.layers.{layer}.block_sparse_moe.gate",
    "expert_gate": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1",
    "expert_up": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3",
    "expert_down": "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2",
}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
    dense = dense_decoder(
        config, default_length=131072, window=config.get("sliding_window", Size, 0)
    )
    experts = read_experts(config, config.get("intermediate_size", Size), renormalise=True)
    return replace(
        dense, layers=tuple(replace(layer, feed_forward=experts) for layer in dense.layers)
    )


FAMILY = Family("mixtral", "MixtralForCausalLM", read_spec, WEIGHT_NAMES)

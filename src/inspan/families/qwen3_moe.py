"""Qwen3 with experts in most or all layers."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import ModelSpec
from inspan.families import qwen3
from inspan.families.common import Family, read_experts, require
from inspan.families.dense import dense_decoder

WEIGHT_NAMES = {
    **qwen3.WEIGHT_NAMES,
    "router": "model.layers.{layer}.mlp.gate",
    "expert_gate": "model.layers.{layer}.mlp.experts.{expert}.gate_proj",
    "expert_up": "model.layers.{layer}.mlp.experts.{expert}.up_proj",
    "expert_down": "model.layers.{layer}.mlp.experts.{expert}.down_proj",
}


def read_spec(config: Config) -> ModelSpec:
    require(config, use_sliding_window=False)  # here on every layer, unlike dense Qwen3's
    bias = config.get("attention_bias", bool, False)
    dense = dense_decoder(
        config, default_length=32768, qkv_bias=bias, output_bias=bias, qk_norm=True
    )
    width = config.get("moe_intermediate_size", Size)
    experts = read_experts(config, width, renormalise=config.get("norm_topk_prob", bool, False))
    every = config.get("decoder_sparse_step", Size, 1)
    left_dense = config.get("mlp_only_layers", list[int], [])
    layers = (
        layer
        if index in left_dense or (index + 1) % every
        else replace(layer, feed_forward=experts)
        for index, layer in enumerate(dense.layers)
    )
    return replace(dense, layers=tuple(layers))


FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", read_spec, WEIGHT_NAMES)

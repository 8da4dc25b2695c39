"""gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

import re

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import LayerSpec, ModelSpec
from inspan.families import qwen3_moe
from inspan.families.common import Family, mixed_layers, read_experts, unsupported
from inspan.families.dense import dense_decoder

WEIGHT_NAMES = {
    **qwen3_moe.WEIGHT_NAMES,
    "sinks": "model.layers.{layer}.self_attn.sinks",
    "router": "model.layers.{layer}.mlp.router",
}
_DEFAULTS = {
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "torch_dtype": "bfloat16",  # OpenAI's configs name no type
}
_DEFAULT_SCALING = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_EXPERT_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
_KINDS = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scales"}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    if not (config.has("rope_scaling") or config.has("rope_parameters")):
        config = config.changed(rope_scaling=_DEFAULT_SCALING)
    for key, usual in (("swiglu_limit", 7.0), ("swiglu_alpha", 1.702)):
        if config.get(key, float, usual) != usual:
            raise unsupported(f"gpt-oss with a {key} other than {usual:g}")
    bias = config.get("attention_bias", bool, True)
    dense = dense_decoder(
        config.changed(layer_types=None), default_length=131072, qkv_bias=bias, output_bias=bias
    )
    experts = read_experts(config, config.get("intermediate_size", Size), renormalise=True)
    experts = replace(experts, bias=True, activation="clamped_silu")
    mixer = replace(dense.layers[0].mixer, sinks=True)
    window = config.get("sliding_window", Size, 0)
    full, sliding = LayerSpec(mixer, experts), LayerSpec(replace(mixer, window=window), experts)
    return replace(dense, layers=mixed_layers(config, full, sliding, "sliding_attention", period=2))


def arrange(tensors: Tensors) -> Tensors:
    """A layer's experts are stored as one stack, in which gate and up rows alternate."""
    arranged = {}
    for name, stored in tensors.items():
        stack = _EXPERT_STACK.fullmatch(name)
        if not stack or len(stored.shape) < 2:
            arranged[f"{name}.weight" if name.endswith(".sinks") else name] = stored
            continue
        stem, product, kind = stack[1], stack[2], _KINDS[stack[3]]
        for expert in range(stored.shape[0]):
            own = stored.at(expert).transposed() if kind == "weight" else stored.at(expert)
            parts = {"down": own}
            if product == "gate_up":
                parts = {"gate": own.rows(0, step=2), "up": own.rows(1, step=2)}
            for part, tensor in parts.items():
                arranged[f"{stem}.{expert}.{part}_proj.{kind}"] = tensor
    return arranged


FAMILY = Family("gpt_oss", "GptOssForCausalLM", read_spec, WEIGHT_NAMES, arrange)

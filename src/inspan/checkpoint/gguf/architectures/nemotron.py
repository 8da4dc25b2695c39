"""Nemotron-H and Nemotron 3, whose layers have one block each."""

import math
from dataclasses import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import unsupported_in
from inspan.checkpoint.gguf.architectures.common import (
    Architecture,
    Keys,
    Values,
    interleaved_queries_and_keys,
)
from inspan.checkpoint.gguf.architectures.routed import routed_experts
from inspan.checkpoint.tensors import StoredTensor

_IN_A_BLOCK = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    **{f"attn_{part}": f"{part}_proj" for part in "qkv"},
    "attn_output": "o_proj",
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    **{f"ffn_{part}": f"{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_exps": f"experts.{{expert}}.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"shared_experts.{part}_proj" for part in ("up", "down")},
}
_NAMES = {"attn_norm": "norm"} | {part: f"mixer.{name}" for part, name in _IN_A_BLOCK.items()}
_OUTER_NAMES = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
_MTP_HEAD = {  # the file's one block is two layers to transformers, and attention keeps the first
    **{f"nextn.{part}": f"mtp.layers.0.{part}" for part in ("eh_proj", "enorm", "hnorm")},
    **{
        part: f"mtp.layers.1.{name}"
        for part, name in _NAMES.items()
        if part.startswith(("ffn_", "exp_"))
    },
    "post_attention_norm": "mtp.layers.1.norm",
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}


def _config(keys: Keys, common: Values) -> Values:
    widths, kv_heads = map(keys.by_layer, ("feed_forward_length", "attention.head_count_kv"))
    if len({*widths} - {0}) > 1 or len({*kv_heads} - {0}) > 1:
        raise unsupported_in(keys.header.metadata.path, "layers of several sizes")
    heads, has_experts = keys("ssm.time_step_rank", Size), "num_experts" in common
    return (routed_experts(keys, common) if has_experts else {}) | {
        "layers_block_type": [
            ("moe" if has_experts else "mlp") if width else "attention" if count else "mamba"
            for width, count in zip(widths, kv_heads, strict=True)
        ],
        "num_nextn_predict_layers": common["mtp_num_hidden_layers"],
        "intermediate_size": max(widths),
        "num_key_value_heads": max(kv_heads),
        "layer_norm_epsilon": common["rms_norm_eps"],
        "n_groups": keys("ssm.group_count", Size),
        "mamba_num_heads": heads,
        "mamba_head_dim": keys("ssm.inner_size", Size) // heads,
        "ssm_state_size": keys("ssm.state_size", Size),
        "conv_kernel": keys("ssm.conv_kernel", Size),
        "use_conv_bias": keys.has_tensor(".ssm_conv1d.bias"),
        "moe_shared_expert_intermediate_size": common.get("shared_expert_intermediate_size"),
        "moe_latent_size": keys("moe_latent_size", int, 0) or None,
    }


def _converted(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    """Without rope, the order of the queries' and keys' rows matters only to a LoRA adapter."""
    if part in ("ssm_a", "ssm_d", "ssm_norm"):
        tensor = replace(tensor, shape=(math.prod(tensor.shape),))
    if part == "ssm_a":
        return replace(tensor, encoding="minus_exp")
    return interleaved_queries_and_keys(part, tensor, config)


_DENSE = Architecture("nemotron_h", _NAMES, _config, _converted, _OUTER_NAMES)
ARCHITECTURES = {"nemotron_h": _DENSE, "nemotron_h_moe": replace(_DENSE, mtp_names=_MTP_HEAD)}

"""Llama, and those whose layers are like its own or like Mixtral's."""

from inspan.checkpoint.config import Size
from inspan.checkpoint.gguf.architectures.common import (
    EXPERTS,
    Architecture,
    Keys,
    Values,
    interleaved_queries_and_keys,
    windows,
    with_axes,
)

_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
}
_MINIMAX = _MIXTRAL | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias.weight"}
_GPT_OSS = EXPERTS | {"ffn_gate_inp": "mlp.router", "attn_sinks": "self_attn.sinks"}


def _llama(keys: Keys, common: Values) -> Values:
    return {"model_type": "mixtral"} if "num_experts" in common else {}


def _mistral3(keys: Keys, common: Values) -> Values:
    growth = {"llama_4_scaling_beta": keys("attention.temperature_scale", float, None)}
    return _llama(keys, common) | {"rope_parameters": common["rope_parameters"] | growth}


def _gpt_oss(keys: Keys, common: Values) -> Values:
    return {
        "dtype": "float32" if common["dtype"] == "float32" else "bfloat16",  # as it was trained
        "intermediate_size": common.get("moe_intermediate_size"),
        "rope_parameters": common["rope_parameters"] | {"truncate": False},  # which no file says
        **windows(keys, period=2),
    }


def _minimax(keys: Keys, common: Values) -> Values:
    return {"intermediate_size": keys("expert_feed_forward_length", Size)}


ARCHITECTURES = {
    "llama": Architecture("llama", _MIXTRAL, _llama, interleaved_queries_and_keys),
    "mistral3": Architecture("ministral3", _MIXTRAL, _mistral3, interleaved_queries_and_keys),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", EXPERTS),
    # Without images, rope's three axes have the same position.
    "qwen3vl": Architecture("qwen3", config=with_axes),
    "qwen3vlmoe": Architecture("qwen3_moe", EXPERTS, with_axes),
    "gpt-oss": Architecture("gpt_oss", _GPT_OSS, _gpt_oss),
    "minimax-m2": Architecture("minimax_m2", _MINIMAX, _minimax),
}

"""A GGUF file's metadata, as transformers' config.json and generation_config.json."""

import re
from collections.abc import Callable
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS, rope_parameters
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from inspan.core.errors import Cause, InspanError

_MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
    "glm4moe": "glm4_moe",
}
# A file names one end token. A chat's turn often ends with another, known only by its spelling.
END_TOKENS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>", "<|return|>", "<|call|>",
})  # fmt: skip
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_GEMMA_27B_LAYERS = 62
_AS_MIXTRAL = ("llama", "mistral3")
_ATTENTION_BIAS = re.compile(r"blk\.\d+\.attn_q(kv)?\.bias")
_Get = Callable[..., Any]


def model_config(header: Header) -> Config:
    metadata = header.metadata
    architecture = _architecture(metadata)

    def get(key: str, value_type: Any, *default: Any) -> Any:
        return metadata.get(f"{architecture}.{key}", value_type, *default)

    if metadata.has("prism.hadamard.version"):
        raise unsupported_in(metadata.path, "a Hadamard transform before its products")
    drafting_layers = get("nextn_predict_layers", int, 0)
    layers = get("block_count", Size) - drafting_layers
    for layer in range(max(layers, 1)):
        _require(header, f"blk.{layer}.attn_norm.weight")
    matrices = (t for name, t in header.tensors.items() if name.startswith("blk.0.attn_q"))
    stored_type = next((t.dtype for t in matrices if len(t.shape) == 2), "")
    hidden_size, heads = get("embedding_length", Size), get("attention.head_count", Size)
    head_size = get("attention.key_length", Size, hidden_size // heads)
    rope = rope_parameters(metadata, architecture, head_size, header.tensors.get(ROPE_DIVISORS))
    values = {
        "model_type": _MODEL_TYPES[architecture],
        "dtype": FLOAT_TYPES.get(stored_type, "bfloat16"),
        "vocab_size": _require(header, "token_embd.weight").shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": get("feed_forward_length", int, 0) or None,
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": drafting_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", Size, heads),
        "head_dim": head_size,
        "max_position_embeddings": get("context_length", Size),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(map(_ATTENTION_BIAS.fullmatch, header.tensors)),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "eos_token_id": _end_tokens(metadata),
        "is_causal": get("attention.causal", bool, True),
    }
    if experts := get("expert_count", int, 0):
        values |= {
            "model_type": "mixtral" if architecture in _AS_MIXTRAL else values["model_type"],
            "num_experts": experts,
            "num_experts_per_tok": get("expert_used_count", Size),
            "moe_intermediate_size": get("expert_feed_forward_length", Size, None),
            "shared_expert_intermediate_size": get("expert_shared_feed_forward_length", Size, None),
            "norm_topk_prob": True,
        }
    if architecture == "qwen3next":
        values["fused_qkvz"] = "blk.0.ssm_in.weight" in header.tensors
    if architecture in _PECULIAR:
        values |= _PECULIAR[architecture](get, values)
    return Config(metadata.path, values)


def _mistral3(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    growth = {"llama_4_scaling_beta": get("attention.temperature_scale", float, None)}
    return {"rope_parameters": common["rope_parameters"] | growth}


def _gemma3(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    local = {"rope_theta": get("rope.freq_base_swa", Positive, 10000.0)}
    layers, share = (
        common["num_hidden_layers"],
        common["hidden_size"] // common["num_attention_heads"],
    )
    return {
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": local,
        },
        # The file does not hold the queries' scale, and that of the largest model is different.
        "query_pre_attn_scalar": share if layers == _GEMMA_27B_LAYERS else common["head_dim"],
        "final_logit_softcapping": get("final_logit_softcapping", float, 0.0) or None,
        **_windows(get, layers, period=6),
    }


def _glm4_moe(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "n_routed_experts": get("expert_count", Size),
        "n_shared_experts": get("expert_shared_count", int, 0),
        "n_group": get("expert_group_count", int, 0) or 1,
        "topk_group": get("expert_group_used_count", int, 0) or 1,
        "scoring_func": "sigmoid" if get("expert_gating_func", int, 0) in (0, 2) else "another",
        "norm_topk_prob": get("expert_weights_norm", bool, False),
        "routed_scaling_factor": get("expert_weights_scale", float, 0.0) or 1.0,
        "first_k_dense_replace": get("leading_dense_block_count", int, 0),
        "num_nextn_predict_layers": common["mtp_num_hidden_layers"],
    }


def _gpt_oss(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "dtype": "bfloat16"
        if common["dtype"] == "float16"
        else common["dtype"],  # as it was trained
        "intermediate_size": common.get("moe_intermediate_size"),
        "rope_parameters": common["rope_parameters"] | {"truncate": False},  # which no file says
        **_windows(get, common["num_hidden_layers"], period=2),
    }


def _qwen35(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    axes = {"mrope_section": get("rope.dimension_sections", list[int])[:3]}
    return _delta_nets(get, common) | {"rope_parameters": common["rope_parameters"] | axes}


def _delta_nets(get: _Get, common: dict[str, Any]) -> dict[str, Any]:
    value_heads = get("ssm.time_step_rank", Size)
    listed = get("attention.recurrent_layers", list[bool], [])[: common["num_hidden_layers"]]
    return {
        "linear_num_key_heads": get("ssm.group_count", Size),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": get("ssm.state_size", Size),
        "linear_value_head_dim": get("ssm.inner_size", Size) // value_heads,
        "linear_conv_kernel_dim": get("ssm.conv_kernel", Size),
        "full_attention_interval": get("full_attention_interval", Size, 4),
        "layer_types": _layer_types(listed, "linear_attention") or None,
    }


_PECULIAR = {
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "qwen3next": _delta_nets,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}


def sampling_config(metadata: Config) -> Config:
    values = {
        own: metadata.get(f"general.sampling.{key}", int | float, None)
        for key, own in _SAMPLING_KEYS.items()
    }
    return Config(metadata.path, values)


def _architecture(metadata: Config) -> str:
    architecture: str = metadata.get("general.architecture", str)
    if architecture not in _MODEL_TYPES:
        raise InspanError(
            Cause.MODEL_UNSUPPORTED,
            f"Inspan does not run the GGUF architecture {architecture[:80]!r}.",
            "This file is a vision tower. Give the model's own file."
            if architecture == "clip"
            else f"Use the model's safetensors, or a GGUF file of: {', '.join(_MODEL_TYPES)}.",
        )
    return architecture


def _require(header: Header, name: str) -> StoredTensor:
    if name not in header.tensors:
        raise damaged(header.metadata.path, f"has no tensor {name}", "Give a whole model's file.")
    return header.tensors[name]


def _end_tokens(metadata: Config) -> list[int]:
    named = [
        metadata.get(f"tokenizer.ggml.{role}_token_id", int, None) for role in ("eos", "eot", "eom")
    ]
    tokens = metadata.get("tokenizer.ggml.tokens", list[str], [])
    spelled = [token for token, spelling in enumerate(tokens) if spelling in END_TOKENS]
    return sorted({token for token in named if token is not None} | set(spelled))


def _windows(get: _Get, layers: int, period: int) -> dict[str, Any]:
    """The pattern is how often a full layer comes, or whether each layer slides."""
    pattern = get("attention.sliding_window_pattern", Size | list[bool], period)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern > 0 for index in range(layers)]
    return {
        "sliding_window": get("attention.sliding_window", Size, None),
        "layer_types": _layer_types(pattern, "sliding_attention"),
    }


def _layer_types(pattern: list[bool], other: str) -> list[str]:
    return [other if is_other else "full_attention" for is_other in pattern]

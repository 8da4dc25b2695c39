"""A GGUF file's metadata, as transformers' config.json and generation_config.json."""

from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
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
    "gemma3": "gemma3_text",
}
# A file names one end token. A chat's turn often ends with another, known only by its spelling.
END_TOKENS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>",
})  # fmt: skip
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_GEMMA_27B_LAYERS = 62


def model_config(header: Header) -> Config:
    metadata = header.metadata
    architecture = _architecture(metadata)

    def get(key: str, value_type: Any, *default: Any) -> Any:
        return metadata.get(f"{architecture}.{key}", value_type, *default)

    layers = get("block_count", Size)
    queries = [_require(header, f"blk.{layer}.attn_q.weight") for layer in range(layers)]
    hidden_size, heads = get("embedding_length", Size), get("attention.head_count", Size)
    head_size = get("attention.key_length", Size, hidden_size // heads)
    rope = rope_parameters(metadata, architecture, head_size, header.tensors.get(ROPE_DIVISORS))
    values = {
        "model_type": _MODEL_TYPES[architecture],
        "dtype": FLOAT_TYPES.get(queries[0].dtype, "bfloat16"),
        "vocab_size": _require(header, "token_embd.weight").shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": get("feed_forward_length", Size),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", Size, heads),
        "head_dim": head_size,
        "max_position_embeddings": get("context_length", Size),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "eos_token_id": _end_tokens(metadata),
    }
    if experts := get("expert_count", int, 0):
        values |= {
            "model_type": "qwen3_moe" if architecture == "qwen3moe" else "mixtral",
            "num_experts": experts,
            "num_experts_per_tok": get("expert_used_count", Size),
            "moe_intermediate_size": get("expert_feed_forward_length", Size, None),
            "norm_topk_prob": True,
        }
    if architecture == "mistral3":
        rope["llama_4_scaling_beta"] = get("attention.temperature_scale", float, None)
    if architecture == "gemma3":
        local = {"rope_theta": get("rope.freq_base_swa", Positive, 10000.0)}
        # The file does not hold the queries' scale, and that of the largest model is different.
        scalar = hidden_size // heads if layers == _GEMMA_27B_LAYERS else head_size
        values |= {
            "rope_parameters": {"full_attention": rope, "sliding_attention": local},
            "query_pre_attn_scalar": scalar,
            "sliding_window": get("attention.sliding_window", Size, None),
            "final_logit_softcapping": get("final_logit_softcapping", float, 0.0) or None,
            "layer_types": _gemma_layer_types(
                get("attention.sliding_window_pattern", Size | list[bool], 6), layers
            ),
        }
    return Config(metadata.path, values)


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


def _gemma_layer_types(pattern: int | list[bool], layers: int) -> list[str]:
    """The pattern is how often a full layer comes, or whether each layer slides."""
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern > 0 for index in range(layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]

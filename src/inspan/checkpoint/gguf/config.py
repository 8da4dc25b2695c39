"""A GGUF file's metadata, as transformers' config.json and generation_config.json."""

import re

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.architectures import ARCHITECTURES, architecture_name
from inspan.checkpoint.gguf.architectures.common import Keys, Values
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS, rope_parameters
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor

# A file names one end token. A chat's turn often ends with another, known only by its spelling.
END_TOKENS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "[EOS]", "[EOT]", "[e~[",
})  # fmt: skip
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_QUERIES = re.compile(r"blk\.\d+\.attn_q.*")
_ATTENTION_BIAS = re.compile(r"blk\.\d+\.attn_q(kv)?\.bias")
_ONLY_A_HEAD = "Give the model's own file. An mtp-*.gguf is read if it lies beside that."


def model_config(header: Header) -> Config:
    metadata = header.metadata
    keys = Keys(header, architecture_name(metadata))
    if metadata.has("prism.hadamard.version"):
        raise unsupported_in(metadata.path, "a Hadamard transform before its products")
    if keys.has_tensor(".nextn.enorm.weight") and not any("blk.0." in n for n in header.tensors):
        raise damaged(metadata.path, "holds only an MTP head", _ONLY_A_HEAD)
    if keys.layers < 1:
        raise damaged(metadata.path, "has no layers")
    architecture = ARCHITECTURES[keys.architecture]
    for layer in range(keys.layers):
        _require(header, f"blk.{layer}.{architecture.first_norm}.weight")
    common = {"model_type": architecture.model_type, **_common_values(keys)}
    return Config(metadata.path, common | architecture.config(keys, common))


def sampling_config(metadata: Config) -> Config:
    values = {
        own: metadata.get(f"general.sampling.{key}", int | float, None)
        for key, own in _SAMPLING_KEYS.items()
    }
    return Config(metadata.path, values)


def _common_values(keys: Keys) -> Values:
    """A size that is listed by layer stays a list, which only some architectures make sense of."""
    metadata, tensors, _ = keys.header
    queries = (tensor for name, tensor in tensors.items() if _QUERIES.fullmatch(name))
    stored_type = next((tensor.dtype for tensor in queries if len(tensor.shape) == 2), "")
    hidden_size, heads = keys("embedding_length", Size), keys("attention.head_count", Size)
    head_size = keys("attention.key_length", Size, hidden_size // heads)
    rope = rope_parameters(metadata, keys.architecture, head_size, tensors.get(ROPE_DIVISORS))
    values = {
        "dtype": FLOAT_TYPES.get(stored_type, "bfloat16"),
        "vocab_size": _require(keys.header, "token_embd.weight").shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys("feed_forward_length", int | list[int], 0) or None,
        "num_hidden_layers": keys.layers,
        "mtp_num_hidden_layers": keys("nextn_predict_layers", int, 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", Size | list[int], heads),
        "head_dim": head_size,
        "max_position_embeddings": keys("context_length", Size),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", Positive, None)
        or keys("attention.layer_norm_epsilon", Positive),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(map(_ATTENTION_BIAS.fullmatch, tensors)),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "mlp_bias": keys.has_tensor(".ffn_up.bias"),
        "eos_token_id": _end_tokens(metadata),
        "is_causal": keys("attention.causal", bool, True),
    }
    if experts := keys("expert_count", int, 0):
        shared_width = keys("expert_shared_feed_forward_length", Size, None)
        values |= {
            "num_experts": experts,
            "num_experts_per_tok": keys("expert_used_count", Size),
            "moe_intermediate_size": keys("expert_feed_forward_length", Size, None),
            "shared_expert_intermediate_size": shared_width,
            "norm_topk_prob": True,
        }
    return values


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

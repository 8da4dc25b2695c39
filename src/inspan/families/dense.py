"""The decoder that most families start from: Llama's config keys and weight names."""

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import AttentionSpec, GatedMlpSpec, LayerSpec, ModelSpec
from inspan.families.common import check_head_size, read_dtype, unsupported
from inspan.families.rope import read_rope

# The decoder's name for each part -> the checkpoint's, less ".weight" or ".bias".
LLAMA_WEIGHT_NAMES = {
    "embedding": "model.embed_tokens",
    "mixer_norm": "model.layers.{layer}.input_layernorm",
    "query": "model.layers.{layer}.self_attn.q_proj",
    "key": "model.layers.{layer}.self_attn.k_proj",
    "value": "model.layers.{layer}.self_attn.v_proj",
    "attention_output": "model.layers.{layer}.self_attn.o_proj",
    "feed_forward_norm": "model.layers.{layer}.post_attention_layernorm",
    "gate": "model.layers.{layer}.mlp.gate_proj",
    "up": "model.layers.{layer}.mlp.up_proj",
    "down": "model.layers.{layer}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}


def dense_decoder(
    config: Config,
    *,
    default_length: int,
    default_head_size: int | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    window: int = 0,
    partial_rope: bool = False,
) -> ModelSpec:
    """Identical layers of attention and a SiLU-gated feed-forward."""
    hidden_size = config.get("hidden_size", Size)
    heads = config.get("num_attention_heads", Size)
    kv_heads = config.get("num_key_value_heads", Size, heads)
    head_size = config.get("head_dim", Size, default_head_size or hidden_size // heads)
    if heads % kv_heads:
        raise damaged(config.path, f"shares {kv_heads} KV heads unevenly among {heads} heads")
    check_head_size(head_size)
    if (activation := config.get("hidden_act", str, "silu")) != "silu":
        raise unsupported(f"the activation {activation!r}")
    layer_count = config.get("num_hidden_layers", Size)
    if _has_window_layers(config, layer_count):
        raise unsupported("sliding-window attention in this family")

    max_length = config.get("max_position_embeddings", Size, default_length)
    rope = read_rope(config, max_length, partial_rope)
    if (turning := int(head_size * rope.share)) % 2 or not 0 < turning <= head_size:
        raise unsupported(f"rope on {turning} of a head's {head_size} values")
    if rope.scaling == "yarn":  # Qwen's instructions add YaRN and leave the length as it was
        max_length = max(max_length, int(rope.original_length * rope.factor))
    window = window if window < max_length else 0
    layer = LayerSpec(
        AttentionSpec(heads, kv_heads, head_size, rope, qkv_bias, output_bias, qk_norm, window),
        GatedMlpSpec(config.get("intermediate_size", Size), mlp_bias),
    )
    return ModelSpec(
        family=config.get("model_type", str),
        vocab_size=config.get("vocab_size", Size),
        hidden_size=hidden_size,
        layers=(layer,) * layer_count,
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        max_length=max_length,
        dtype=read_dtype(config),
    )


def _has_window_layers(config: Config, layer_count: int) -> bool:
    if layer_types := config.get("layer_types", list[str], []):
        return "sliding_attention" in layer_types
    full_layers: int = config.get("max_window_layers", int, 28)  # Qwen's windows start above these
    return config.get("use_sliding_window", bool, False) and layer_count > full_layers

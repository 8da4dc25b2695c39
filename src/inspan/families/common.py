"""What families share: the config keys and weight names that began with Llama."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import DTYPE_NAMES, Dtype
from inspan.core.spec import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    GatedMlpSpec,
    LayerSpec,
    ModelSpec,
    RopeSpec,
)

MAX_HEAD_SIZE = 256
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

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


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read_spec: Callable[[Config], ModelSpec]
    weight_names: Mapping[str, str]
    arrange: Callable[[Tensors], Tensors] = dict  # from the files' tensors to those that are named


def unsupported(feature: str, fix: str = "Use a model without it.") -> InspanError:
    return InspanError(Cause.MODEL_UNSUPPORTED, f"Inspan does not run {feature}.", fix)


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


def check_head_size(head_size: int) -> None:
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise unsupported(f"heads of size {head_size}, only even sizes up to {MAX_HEAD_SIZE}")


def read_dtype(config: Config) -> Dtype:
    name = config.get("dtype", str, config.get("torch_dtype", str, "float32"))
    return DTYPE_NAMES.get(name, "float32")


def read_activation(config: Config, key: str) -> Activation:
    name = config.get(key, str)
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    return _ACTIVATIONS[name]


def require(config: Config, **values: bool) -> None:
    """Switches that Inspan runs in only one position, which is also their default."""
    for key, value in values.items():
        if config.get(key, bool, value) != value:
            raise unsupported(f"this family with {key} set to {str(not value).lower()}")


def read_experts(config: Config, width: int, renormalise: bool) -> ExpertsSpec:
    count = config.get("num_experts", Size, None) or config.get("num_local_experts", Size)
    active = config.get("num_experts_per_tok", Size)
    if active > count:
        raise damaged(config.path, f"gives each token {active} of only {count} experts")
    return ExpertsSpec(count, active, width, renormalise)


def mixed_layers(
    config: Config, full: LayerSpec, other: LayerSpec, other_type: str, period: int
) -> tuple[LayerSpec, ...]:
    """As `layer_types` lists them. Without that, the last of each period has full attention."""
    count = config.get("num_hidden_layers", Size)
    usual = [other_type if (index + 1) % period else "full_attention" for index in range(count)]
    types = config.get("layer_types", list[str], usual)
    if len(types) != count:
        raise damaged(config.path, f"has {len(types)} layer_types for {count} layers")
    by_type = {"full_attention": full, other_type: other}
    if unknown := sorted(set(types) - by_type.keys()):
        raise damaged(config.path, f"has {unknown[0]!r} in layer_types, which this family lacks")
    return tuple(by_type[kind] for kind in types)


def _has_window_layers(config: Config, layer_count: int) -> bool:
    if layer_types := config.get("layer_types", list[str], []):
        return "sliding_attention" in layer_types
    full_layers: int = config.get("max_window_layers", int, 28)  # Qwen's windows start above these
    return config.get("use_sliding_window", bool, False) and layer_count > full_layers


def read_rope(config: Config, max_length: int, partial: bool = False) -> RopeSpec:
    """Reads `rope_parameters`, and the older `rope_theta` with `rope_scaling`.

    `partial` is for the families whose rope may turn a part of each head, along three axes.
    """
    rope = config.section("rope_scaling") or config.section("rope_parameters") or config
    theta = rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10000.0))
    scaled = _read_scaling(config, rope, theta, max_length)
    key = "partial_rotary_factor"
    if not partial:
        if any(source.get(key, float, 1.0) != 1.0 for source in (rope, config)):
            raise unsupported("rope on a part of each head in this family")
        return scaled
    share = rope.get(key, Positive, config.get(key, Positive, 1.0))
    axis_pairs = rope.get("mrope_section", tuple[Size, Size, Size], ())
    return replace(scaled, share=share, axis_pairs=axis_pairs)


def _read_scaling(config: Config, rope: Config, theta: float, max_length: int) -> RopeSpec:
    scaling = rope.get("rope_type", str, rope.get("type", str, "default"))
    if scaling == "default":
        return RopeSpec(theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise unsupported(f"the rope scaling {scaling!r}")
    factor = rope.get("factor", Positive)
    key = "original_max_position_embeddings"
    original_length = config.get(key, Size, rope.get(key, Size, max_length))
    if scaling == "linear":
        return RopeSpec(theta, scaling, factor)
    if scaling == "llama3":
        slow, fast = rope.get("low_freq_factor", Positive), rope.get("high_freq_factor", Positive)
        if fast < slow:
            raise damaged(config.path, "has a high_freq_factor below its low_freq_factor")
        return RopeSpec(theta, scaling, factor, original_length, slow, fast)
    return RopeSpec(
        theta,
        scaling,
        factor,
        original_length,
        slow_turns=rope.get("beta_slow", Positive, 1.0),
        fast_turns=rope.get("beta_fast", Positive, 32.0),
        round_ramp=rope.get("truncate", bool, True),
        amplitude=rope.get("attention_factor", Positive, _yarn_amplitude(rope, factor)),
    )


def _yarn_amplitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    scale, scale_all = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    if scale and scale_all:
        return float((1 + growth * scale) / (1 + growth * scale_all))
    return 1 + growth

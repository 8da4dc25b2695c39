"""Gemma 4: dense, with experts, or small, with borrowed caches and layer inputs."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import (
    AttentionSpec,
    BorrowedAttentionSpec,
    ExpertsBesideMlpSpec,
    GatedMlpSpec,
    LayerInputSpec,
    LayerSpec,
    ModelSpec,
    QueryScale,
    RopeSpec,
    StreamScaleSpec,
)
from inspan.families import gemma3, gemma4_vision
from inspan.families.common import (
    Family,
    check_head_size,
    read_activation,
    read_dtype,
    read_experts,
    read_layer_types,
    unsupported,
)
from inspan.families.qwen3_5_moe import experts_apart
from inspan.families.rope import read_rope
from inspan.families.text_part import text_config, text_tensors

_IN_A_LAYER = {
    "key_as_value": "self_attn.k_proj",
    "stream_scale": "layer_scalar",
    "mlp_post_norm": "post_feedforward_layernorm_1",
    "router": "router.proj",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
    "expert_gate": "experts.{expert}.gate_proj",
    "expert_up": "experts.{expert}.up_proj",
    "expert_down": "experts.{expert}.down_proj",
    "layer_input_gate": "per_layer_input_gate",
    "layer_input_output": "per_layer_projection",
    "layer_input_norm": "post_per_layer_input_norm",
}
WEIGHT_NAMES = {
    **gemma3.WEIGHT_NAMES,
    **gemma4_vision.WEIGHT_NAMES,
    **{part: "model.layers.{layer}." + name for part, name in _IN_A_LAYER.items()},
    "layer_embedding": "model.embed_tokens_per_layer",
    "layer_projection": "model.per_layer_model_projection",
    "layer_projection_norm": "model.per_layer_projection_norm",
}
_BARE_NAMES = (".layer_scalar", ".router.scale", ".router.per_expert_scale")  # without ".weight"
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}
_MOST_HEAD_SIZE = 512
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def read_spec(config: Config) -> ModelSpec:
    family = config.get("model_type", str)
    config = config.with_defaults(**(_UNIFIED_DEFAULTS if "unified" in family else _DEFAULTS))
    if config.get("use_bidirectional_attention", str, "vision") != "vision":
        raise unsupported("this family with use_bidirectional_attention for text")
    hidden_size, dtype = config.get("hidden_size", Size), read_dtype(config)
    max_length = config.get("max_position_embeddings", Size, 131072)
    return ModelSpec(
        family=family,
        vocab_size=config.get("vocab_size", Size),
        hidden_size=hidden_size,
        layers=_read_layers(config, max_length),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", bool, True),
        max_length=max_length,
        dtype="bfloat16" if dtype == "float16" else dtype,  # as for Gemma 3
        post_norms=True,
        embedding_scale=hidden_size**0.5,
        logit_cap=config.get("final_logit_softcapping", Positive, 0.0),
    )


def _read_layers(config: Config, max_length: int) -> tuple[LayerSpec, ...]:
    *earlier, _ = read_layer_types(config, "sliding_attention", 6)
    kinds = [*earlier, "full_attention"]  # whatever the config says, as in transformers
    first_borrower = len(kinds) - config.get("num_kv_shared_layers", _Count, 0)
    widens = config.get("use_double_wide_mlp", bool, False)
    after = _read_last_blocks(config)
    lenders: dict[str, BorrowedAttentionSpec] = {}
    layers = []
    for index, (kind, changes) in enumerate(zip(kinds, _read_changes(config, kinds), strict=True)):
        own = _read_attention(config.changed(**changes), kind, max_length)
        borrows = index >= first_borrower
        if not borrows:
            lenders[kind] = BorrowedAttentionSpec(index, own)
        elif kind not in lenders or lenders[kind].attention != own:
            raise damaged(config.path, f"has no layer whose cache layer {index} could share")
        feed_forward = _read_feed_forward(config, 2 if borrows and widens else 1)
        layers.append(LayerSpec(lenders[kind] if borrows else own, feed_forward, after))
    return tuple(layers)


def _read_changes(config: Config, kinds: list[str]) -> list[dict[str, Any]]:
    """To each layer's heads. Google's configs have `global` keys, and transformers saves a list."""
    full = {"head_dim": config.get("global_head_dim", Size, 512)}
    kv_heads = config.get("num_global_key_value_heads", Size, None)
    if kv_heads and config.get("attention_k_eq_v", bool, False):
        full["num_key_value_heads"] = kv_heads
    listed = config.get("per_layer_config", dict[str, dict[str, Any]], None)
    if listed is None:
        return [full if kind == "full_attention" else {} for kind in kinds]
    changes: list[dict[str, Any]] = [{} for _ in kinds]
    for index, own in listed.items():
        if not index.isdecimal() or int(index) >= len(kinds):
            raise damaged(config.path, f"has {index!r} in per_layer_config, which is no layer")
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise unsupported(f"a per_layer_config that sets {others[0]}")
        changes[int(index)] = own
    return changes


def _read_attention(config: Config, kind: str, max_length: int) -> AttentionSpec:
    heads, kv_heads, head_size, window = (
        config.get(key, Size)
        for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window")
    )
    if heads % kv_heads:
        raise damaged(config.path, f"shares {kv_heads} KV heads unevenly among {heads} heads")
    check_head_size(head_size, _MOST_HEAD_SIZE)
    bias, is_full = config.get("attention_bias", bool, False), kind == "full_attention"
    return AttentionSpec(
        heads,
        kv_heads,
        head_size,
        _read_rope(config, kind, max_length),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        window=0 if is_full else window,
        query_scale=QueryScale(head_size**0.5),  # scores are not scaled at all
        value_norm=True,
        always_causal=is_full,
        keys_as_values=config.get("attention_k_eq_v", bool, False) and is_full,
    )


def _read_rope(config: Config, kind: str, max_length: int) -> RopeSpec:
    by_kind = Config(config.path, config.get("rope_parameters", dict, _ROPES))
    rope = Config(config.path, by_kind.get(kind, dict))
    if rope.get("rope_type", str, "default") != "proportional":
        return read_rope(rope, max_length)
    share = Annotated[float, msgspec.Meta(ge=0, le=1)]
    return RopeSpec(
        rope.get("rope_theta", Positive),
        "linear",
        rope.get("factor", Positive, 1.0),
        moving=rope.get("partial_rotary_factor", share, 1.0),
    )


def _read_feed_forward(config: Config, widths: int) -> GatedMlpSpec | ExpertsBesideMlpSpec:
    activation = read_activation(config, "hidden_activation")
    mlp = GatedMlpSpec(widths * config.get("intermediate_size", Size), activation=activation)
    if not config.get("enable_moe_block", bool, False):
        return mlp
    named = config.changed(num_experts_per_tok=config.get("top_k_experts", Size))
    experts = read_experts(named, config.get("moe_intermediate_size", Size), renormalise=True)
    return ExpertsBesideMlpSpec(mlp, replace(experts, activation=activation))


def _read_last_blocks(config: Config) -> tuple[LayerInputSpec | StreamScaleSpec, ...]:
    vocab_size = config.get("vocab_size_per_layer_input", _Count, 262144)
    if not (size := config.get("hidden_size_per_layer_input", _Count, 0)):
        return (StreamScaleSpec(),)
    if vocab_size < config.get("vocab_size", Size):
        raise unsupported("a vocab_size_per_layer_input that leaves tokens out")
    activation = read_activation(config, "hidden_activation")
    image_row = config.get("pad_token_id", _Count, 0)
    return LayerInputSpec(size, vocab_size, activation, image_row), StreamScaleSpec()


def _read_text_part(config: Config) -> ModelSpec:
    tied = config.get("tie_word_embeddings", bool, True)
    return read_spec(text_config(config).changed(tie_word_embeddings=tied))


def _read_with_images(config: Config) -> ModelSpec:
    spec = _read_text_part(config)
    if not config.has("vision_config"):
        return spec
    two_way = text_config(config).has("use_bidirectional_attention")
    return replace(spec, vision=gemma4_vision.read_vision(config, two_way))


def _arrange(tensors: Tensors) -> Tensors:
    return {
        f"{name}.weight" if name.endswith(_BARE_NAMES) else name: tensor
        for name, tensor in experts_apart(text_tensors(tensors)).items()
    } | gemma4_vision.tower_tensors(tensors)


def _spare_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """A checkpoint may store keys' and values' weights for layers that borrow theirs."""
    return tuple(
        f"model.layers.{index}.self_attn.{name}."
        for index, layer in enumerate(spec.layers)
        if isinstance(layer.mixer, BorrowedAttentionSpec)
        for name in ("k_proj", "v_proj", "k_norm")
    )


FAMILIES = [
    Family(
        *kind,
        WEIGHT_NAMES,
        _arrange,
        own_keys=("per_layer_config",),
        spare_prefixes=_spare_prefixes,
    )
    for kind in (
        ("gemma4_text", "Gemma4ForCausalLM", read_spec),
        ("gemma4", "Gemma4ForConditionalGeneration", _read_with_images),
        ("gemma4_unified_text", "Gemma4UnifiedForCausalLM", read_spec),
        ("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", _read_text_part),
    )
]

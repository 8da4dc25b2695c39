"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without rope, or a feed-forward."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.model.spec import (
    AttentionSpec,
    LayerSpec,
    MambaSpec,
    ModelSpec,
    NoBlock,
    PlainMlpSpec,
)
from inspan.families.common import (
    Family,
    check_head_size,
    read_activation,
    read_dtype,
    require,
    unsupported,
)
from inspan.families.routed import read_routed_experts

_IN_A_BLOCK = {
    **{f"mamba_{part}": "in_proj" for part in ("query", "key", "value", "gate", "step")},
    **{f"{part}_filter": "conv1d" for part in ("query", "key", "value")},
    "log_rates": "A_log",
    "step_bias": "dt_bias",
    "skip": "D",
    "mamba_norm": "norm",
    "mamba_output": "out_proj",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention_output": "o_proj",
    "router": "gate",
    "score_bias": "gate.e_score_correction_bias",
    "into_latent": "fc1_latent_proj",
    "out_of_latent": "fc2_latent_proj",
    **{part: f"{part}_proj" for part in ("up", "down")},
    **{f"expert_{part}": f"experts.{{expert}}.{part}_proj" for part in ("up", "down")},
    **{f"shared_{part}": f"shared_experts.{part}_proj" for part in ("up", "down")},
}
WEIGHT_NAMES = {
    "embedding": "backbone.embeddings",
    **dict.fromkeys(["mixer_norm", "feed_forward_norm"], "backbone.layers.{layer}.norm"),
    **{part: f"backbone.layers.{{layer}}.mixer.{name}" for part, name in _IN_A_BLOCK.items()},
    "final_norm": "backbone.norm_f",
    "head": "lm_head",
}
_IN_ATTENTION = ("query", "key", "value", "attention_output")
_MTP_NAMES = {  # the head's attention and its experts are stored as two layers
    **{
        part: f"mtp.layers.{int(part not in _IN_ATTENTION)}.mixer.{name}"
        for part, name in _IN_A_BLOCK.items()
    },
    "mtp_token_norm": "mtp.layers.0.enorm",
    "mtp_state_norm": "mtp.layers.0.hnorm",
    "mtp_input": "mtp.layers.0.eh_proj",
    "mixer_norm": "mtp.layers.0.norm",
    "feed_forward_norm": "mtp.layers.1.norm",
    "final_norm": "mtp.layers.1.final_layernorm",
}
_DEFAULTS = {"mlp_hidden_act": "relu2", "num_key_value_heads": 8, "attention_head_dim": 128}
# For training or other engines' kernels, implied, or in the published configs and in no code.
_IDLE = """auto_map chunk_size expand intermediate_size norm_eps rms_norm_eps num_logits_to_keep
    partial_rotary_factor rope_theta rescale_prenorm_residual residual_in_fp32 use_mamba_kernels
    time_step_floor time_step_max time_step_min time_step_rank moe_shared_expert_overlap
    num_hidden_layers"""
_BARE = (".A_log", ".dt_bias", ".D", ".e_score_correction_bias")
_MOST_STATE_SIZE = 256  # the kernels hold whole keys in registers
_MOST_TAPS = 16


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    require(config, attention_bias=False, mlp_bias=False, use_bias=False, mamba_proj_bias=False)
    for key in _IDLE.split():
        config.has(key)
    pattern = config.get("hybrid_override_pattern", str, "")
    kinds = config.get("layers_block_type", list[str], None) or config.get(
        "layer_types", list[str], [*pattern]
    )
    if not kinds:
        raise damaged(config.path, "has no layers_block_type and no hybrid_override_pattern")
    if unknown := sorted(set(kinds) - set(_LAYERS)):
        raise unsupported(f"layers of the kind {unknown[0]!r} in this family")
    layers = {kind: _LAYERS[kind](config) for kind in dict.fromkeys(kinds)}
    return ModelSpec(
        family=config.get("model_type", str),
        vocab_size=config.get("vocab_size", Size),
        hidden_size=config.get("hidden_size", Size),
        layers=tuple(layers[kind] for kind in kinds),
        norm_eps=config.get("layer_norm_epsilon", Positive, 1e-5),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        max_length=config.get("max_position_embeddings", Size, 4096),
        dtype=read_dtype(config),
        mtp_layer=_mtp_layer(config, {_LAYERS[kind]: layer for kind, layer in layers.items()}),
    )


def _mtp_layer(config: Config, own: dict[Callable[..., LayerSpec], LayerSpec]) -> LayerSpec | None:
    """Attention and then experts, like the model's own. No other kind of head is published."""
    pattern = config.get("mtp_hybrid_override_pattern", str, "*E")
    readers = [*map(_LAYERS.get, config.get("mtp_layers_block_type", list[str], [*pattern]))]
    is_usual = readers == [_attention, _experts] and _attention in own and _experts in own
    if config.get("num_nextn_predict_layers", int, 0) > 0 and is_usual:
        return LayerSpec(own[_attention].mixer, own[_experts].feed_forward)
    return None


def _mamba(config: Config) -> LayerSpec:
    mamba = MambaSpec(
        groups=config.get("mamba_n_groups", Size, config.get("n_groups", Size, 8)),
        heads=config.get("mamba_num_heads", Size, 128),
        state_size=config.get("ssm_state_size", Size, 128),
        head_size=config.get("mamba_head_dim", Size, 64),
        taps=config.get("mamba_d_conv", Size, config.get("conv_kernel", Size, 4)),
        filter_bias=config.get("mamba_conv_bias", bool, config.get("use_conv_bias", bool, True)),
    )
    if mamba.heads % mamba.groups:
        raise damaged(config.path, f"puts {mamba.heads} Mamba heads in {mamba.groups} groups")
    if (size := max(mamba.state_size, mamba.head_size)) > _MOST_STATE_SIZE:
        raise unsupported(f"Mamba states or heads of size {size}, only up to {_MOST_STATE_SIZE}")
    if mamba.taps > _MOST_TAPS:
        raise unsupported(f"a convolution over {mamba.taps} tokens, only up to {_MOST_TAPS}")
    if (activation := config.get("mamba_hidden_act", str, "silu")) not in ("silu", "swish"):
        raise unsupported(f"Mamba with the activation {activation!r}")
    for key in ("time_step_limit", "mamba_dt_limit"):
        low, high = config.get(key, tuple[float, float | dict[str, Any]], (0, 1e38))
        if low > 0 or (isinstance(high, float) and high < 1e38):  # infinity is saved as an object
            raise unsupported(f"Mamba with a {key}")
    return LayerSpec(mamba, NoBlock())


def _attention(config: Config) -> LayerSpec:
    heads = config.get("num_attention_heads", Size)
    kv_heads = config.get("num_key_value_heads", Size, heads)
    head_size = config.get("head_dim", Size, config.get("attention_head_dim", Size, 128))
    if heads % kv_heads:
        raise damaged(config.path, f"shares {kv_heads} KV heads unevenly among {heads} heads")
    check_head_size(head_size)
    if config.has("sliding_window"):
        raise unsupported("sliding-window attention in this family")
    return LayerSpec(AttentionSpec(heads, kv_heads, head_size, rope=None), NoBlock())


def _mlp(config: Config) -> LayerSpec:
    activation = read_activation(config, "mlp_hidden_act")
    return LayerSpec(
        NoBlock(), PlainMlpSpec(config.get("intermediate_size", Size), False, activation)
    )


def _experts(config: Config) -> LayerSpec:
    if config.get("n_shared_experts", int, 1) != 1:
        raise unsupported("this family with n_shared_experts other than 1")
    experts = replace(
        read_routed_experts(config),
        activation=read_activation(config, "mlp_hidden_act"),
        shared_width=config.get("moe_shared_expert_intermediate_size", Size),
        plain=True,
        latent_size=config.get("moe_latent_size", Size, 0),
    )
    return LayerSpec(NoBlock(), experts)


_LAYERS: dict[str, Callable[[Config], LayerSpec]] = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["*", "attention", "full_attention"], _attention),
    **dict.fromkeys(["-", "mlp"], _mlp),
    **dict.fromkeys(["E", "moe"], _experts),
}


def arrange(tensors: Tensors) -> Tensors:
    """transformers may also save the prefix and the stacks of experts that it holds in memory."""
    arranged: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^model\.", "backbone.", name)
        block, _, last = name.rpartition(".")
        if block.endswith(".experts") and len(tensor.shape) == 3:
            arranged |= {f"{block}.{n}.{last}.weight": tensor.at(n) for n in range(tensor.shape[0])}
        else:
            arranged[name + ".weight" * name.endswith(_BARE)] = tensor
    return arranged


FAMILY = Family("nemotron_h", "NemotronHForCausalLM", read_spec, WEIGHT_NAMES, arrange, _MTP_NAMES)

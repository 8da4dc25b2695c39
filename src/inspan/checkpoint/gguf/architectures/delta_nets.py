"""Qwen3-Next and Qwen3.5, most of whose layers are delta nets."""

from dataclasses import replace
from functools import partial

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.gguf.architectures.common import (
    EXPERTS,
    PRODUCTS,
    Architecture,
    Keys,
    Values,
    attention_rows,
    layer_types,
    norms_plus_one,
    with_axes,
)
from inspan.checkpoint.tensors import StoredTensor, TiledHeads

_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias.weight",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_WITH_EXPERTS = {
    **_DELTA_NET,
    **EXPERTS,
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in PRODUCTS},
}
_NEXT = _WITH_EXPERTS | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}
_MTP_HEAD = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_WIDE_HEADS = ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
_NUMBER_A_HEAD = ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt")


def _delta_nets(keys: Keys) -> Values:
    value_heads = keys("ssm.time_step_rank", Size)
    listed = keys("attention.recurrent_layers", list[bool], [])[: keys.layers]
    return {
        "linear_num_key_heads": keys("ssm.group_count", Size),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys("ssm.state_size", Size),
        "linear_value_head_dim": keys("ssm.inner_size", Size) // value_heads,
        "linear_conv_kernel_dim": keys("ssm.conv_kernel", Size),
        "full_attention_interval": keys("full_attention_interval", Size, 4),
        "layer_types": layer_types(listed, "linear_attention") or None,
    }


def _qwen3_next(keys: Keys, common: Values) -> Values:
    return _delta_nets(keys) | {"fused_qkvz": keys.has_tensor(".ssm_in.weight")}


def _qwen3_5(keys: Keys, common: Values) -> Values:
    return _delta_nets(keys) | with_axes(keys, common)


def _fused_rows(part: str, is_recurrent: bool, config: Config) -> dict[str, int]:
    if not is_recurrent:  # each query comes with a gate
        heads = 2 * config.get("num_attention_heads", Size)
        return attention_rows(part, is_recurrent, config.changed(num_attention_heads=heads))
    heads = config.get("linear_num_value_heads", Size)
    values = heads * config.get("linear_value_head_dim", Size)
    fused = {
        "attn_qkv_gate": {"attn_qkv": _key_rows(config) + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    return fused.get(part, {})


def _converted(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    if part == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:  # llama-quantize drops the 1
        return replace(tensor, shape=(1, *tensor.shape))
    if part == "ssm_a":
        return replace(tensor, encoding="minus_exp")
    return tensor if part == "ssm_norm" else norms_plus_one(part, tensor, config)


def _with_tiled_heads(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    tensor, key_heads = _converted(part, tensor, config), config.get("linear_num_key_heads", Size)
    per_key = config.get("linear_num_value_heads", Size) // key_heads
    if per_key < 2 or part not in (*_WIDE_HEADS, *_NUMBER_A_HEAD):
        return tensor
    tiled = TiledHeads(
        dimension=int(part == "ssm_out"),
        start=_key_rows(config) if part in ("attn_qkv", "ssm_conv1d") else 0,
        key_heads=key_heads,
        per_key=per_key,
        size=config.get("linear_value_head_dim", Size) if part in _WIDE_HEADS else 1,
    )
    return replace(tensor, tiled=tiled)


def _key_rows(config: Config) -> int:
    """Those of queries and keys, which lie before the values'."""
    heads: int = config.get("linear_num_key_heads", Size)
    size: int = config.get("linear_key_head_dim", Size)
    return 2 * heads * size


_hybrid = partial(Architecture, mtp_names=_MTP_HEAD, fused_rows=_fused_rows)
ARCHITECTURES = {
    "qwen3next": _hybrid("qwen3_next", _NEXT, _qwen3_next, _converted),
    "qwen35": _hybrid("qwen3_5_text", _DELTA_NET, _qwen3_5, _with_tiled_heads),
    "qwen35moe": _hybrid("qwen3_5_moe_text", _WITH_EXPERTS, _qwen3_5, _with_tiled_heads),
}

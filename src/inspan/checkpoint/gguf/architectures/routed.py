"""DeepSeek, Kimi and GLM: experts that are routed alike, and mostly latent attention."""

from functools import partial

from inspan.checkpoint.config import Size
from inspan.checkpoint.files import unsupported_in
from inspan.checkpoint.gguf.architectures.common import (
    EXPERTS,
    PRODUCTS,
    Architecture,
    Keys,
    Values,
)
from inspan.checkpoint.tensors import Tensors, joined

_ROUTED = {
    **EXPERTS,
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in PRODUCTS},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias.weight",
}
_LATENT = {
    **_ROUTED,
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    **{f"attn_{part}_b": f"self_attn.{part}_b_proj" for part in ("kv", "k", "v")},
}
_INDEXED = _LATENT | {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_MTP_HEAD = {
    **{f"nextn.{part}": f"mtp.layers.0.{part}" for part in ("eh_proj", "enorm", "hnorm")},
    "nextn.shared_head_norm": "mtp.layers.0.shared_head.norm",
}
_SCORING = {1: "softmax", 2: "sigmoid"}
_GLM_5_2_LENGTH = 1 << 20


def routed_experts(keys: Keys, common: Values) -> Values:
    """Early files do not name their scoring, and only sigmoids come with a bias."""
    if "num_experts" not in common:
        raise unsupported_in(keys.header.metadata.path, f"{keys.architecture} without experts")
    scoring = keys("expert_gating_func", int, 0) or 1 + keys.has_tensor(".exp_probs_b.bias")
    groups = keys("expert_group_count", int, 0) or 1
    return {
        "n_routed_experts": common["num_experts"],
        "n_shared_experts": keys("expert_shared_count", int, 0),
        "n_group": groups,
        "topk_group": keys("expert_group_used_count", int, 0) or groups,
        "scoring_func": _SCORING.get(scoring, "another"),
        "norm_topk_prob": keys("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys("expert_weights_scale", float, 0.0) or 1.0,
        "first_k_dense_replace": keys("leading_dense_block_count", int, 0),
        "num_nextn_predict_layers": common["mtp_num_hidden_layers"],
    }


def _latent(keys: Keys, common: Values) -> Values:
    """A file whose kv_b is in one piece has a head's sizes under the usual keys."""
    if keys("attention.temperature_scale", float, 0.0):
        raise unsupported_in(keys.header.metadata.path, "latent attention with a temperature")
    rotary, rope = keys("rope.dimension_count", Size), common["rope_parameters"]
    weight = round(10 * (rope.get("mscale_all_dim") or 0.0), 6)  # the converter stores a tenth
    return routed_experts(keys, common) | {
        "num_key_value_heads": common["num_attention_heads"],
        "kv_lora_rank": keys("attention.kv_lora_rank", Size),
        "q_lora_rank": keys("attention.q_lora_rank", int, 0) or None,
        "qk_nope_head_dim": keys("attention.key_length_mla", Size, common["head_dim"]) - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": keys(
            "attention.value_length_mla", Size, keys("attention.value_length", Size)
        ),
        "rope_parameters": rope
        | {"partial_rotary_factor": 1.0, "mscale": weight, "mscale_all_dim": weight},
    }


def _deepseek2(keys: Keys, common: Values) -> Values:
    values = _latent(keys, common)
    older = {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    return values | older if values["scoring_func"] == "softmax" else values


def _indexed(keys: Keys, common: Values) -> Values:
    return _latent(keys, common) | {
        "index_n_heads": keys("attention.indexer.head_count", Size),
        "index_head_dim": keys("attention.indexer.key_length", Size),
        "index_topk": keys("attention.indexer.top_k", Size),
    }


def _selecting_layers(keys: Keys) -> list[bool]:
    """Early files of GLM-5.2 do not say. llama.cpp knows those by their length too."""
    period = 4 if keys("context_length", Size) >= _GLM_5_2_LENGTH else 1
    usual = [layer < 2 or (layer - 2) % period == 0 for layer in range(keys.layers)]
    listed: list[bool] = keys("attention.indexer.types", list[bool], usual)
    return listed[: keys.layers]


def _glm_dsa(keys: Keys, common: Values) -> Values:
    kinds = ["full" if selects else "shared" for selects in _selecting_layers(keys)]
    return _indexed(keys, common) | {"indexer_types": kinds}


def _with_whole_kv_b(tensors: Tensors, keys: Keys) -> Tensors:
    own = dict(tensors)
    for name in filter(lambda name: name.endswith(".k_b_proj.weight"), tensors):
        parts = own.pop(name), own.pop(name.replace(".k_b_", ".v_b_"), None)
        own[name.replace(".k_b_", ".kv_b_")] = joined(*parts, "attn_k_b", is_transposed=True)
    return own


def _without_spare_indexers(tensors: Tensors, keys: Keys) -> Tensors:
    """A file may have copies in the layers that borrow a selection."""
    borrowers = (layer for layer, selects in enumerate(_selecting_layers(keys)) if not selects)
    spare = tuple(f"model.layers.{layer}.self_attn.indexer." for layer in borrowers)
    return _with_whole_kv_b({n: t for n, t in tensors.items() if not n.startswith(spare)}, keys)


_drafting = partial(Architecture, mtp_names=_MTP_HEAD)
ARCHITECTURES = {
    "glm4moe": _drafting("glm4_moe", _ROUTED, routed_experts),
    "deepseek2": _drafting("deepseek_v3", _LATENT, _deepseek2, rearranged=_with_whole_kv_b),
    "deepseek32": _drafting("deepseek_v32", _INDEXED, _indexed, rearranged=_with_whole_kv_b),
    "glm-dsa": _drafting("glm_moe_dsa", _INDEXED, _glm_dsa, rearranged=_without_spare_indexers),
}

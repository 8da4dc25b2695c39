"""DeepSeek, Kimi and GLM: experts that are routed alike, and mostly latent attention."""

from dataclasses import replace
from functools import partial

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.architectures.common import (
    EXPERTS,
    PRODUCTS,
    Architecture,
    Keys,
    Values,
)
from inspan.checkpoint.tensors import StoredTensor, Tensors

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


def _glm_dsa(keys: Keys, common: Values) -> Values:
    """Early files of GLM-5.2 do not say which layers select. llama.cpp knows them by length too."""
    period = 4 if common["max_position_embeddings"] >= _GLM_5_2_LENGTH else 1
    usual = [layer < 2 or (layer - 2) % period == 0 for layer in range(keys.layers)]
    selects = keys("attention.indexer.types", list[bool], usual)[: keys.layers]
    return _indexed(keys, common) | {"indexer_types": ["full" if s else "shared" for s in selects]}


def _with_whole_kv_b(tensors: Tensors, config: Config) -> Tensors:
    """And without the copies of an indexer that a file may have in layers which borrow."""
    kinds = enumerate(config.get("indexer_types", list[str], []))
    spare = tuple(f"model.layers.{n}.self_attn.indexer." for n, kind in kinds if kind == "shared")
    joined = {name: tensor for name, tensor in tensors.items() if not name.startswith(spare)}
    for name in filter(lambda name: name.endswith(".k_b_proj.weight"), tensors):
        keys, values = joined.pop(name), joined.pop(name.replace(".k_b_", ".v_b_"), None)
        if not values or len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
            raise damaged(keys.path, "has an attn_k_b with no attn_v_b that fits it")
        joined[name.replace(".k_b_", ".kv_b_")] = _by_head(keys, values)
    return joined


def _by_head(keys: StoredTensor, values: StoredTensor) -> StoredTensor:
    heads, latent, key_size = keys.shape
    shape = heads * (key_size + values.shape[1]), latent
    return replace(
        keys, dtype="F32", shape=shape, size=keys.size + values.size, by_head=(keys, values)
    )


_with_latents = partial(Architecture, mtp_names=_MTP_HEAD, join=_with_whole_kv_b)
ARCHITECTURES = {
    "glm4moe": Architecture("glm4_moe", _ROUTED, routed_experts, mtp_names=_MTP_HEAD),
    "deepseek2": _with_latents("deepseek_v3", _LATENT, _deepseek2),
    "deepseek32": _with_latents("deepseek_v32", _INDEXED, _indexed),
    "glm-dsa": _with_latents("glm_moe_dsa", _INDEXED, _glm_dsa),
}

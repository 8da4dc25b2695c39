"""Gemma 3 and 4."""

from inspan.checkpoint.config import Positive, Size
from inspan.checkpoint.gguf.architectures.common import (
    PRODUCTS,
    Architecture,
    Keys,
    Values,
    norms_plus_one,
    windows,
)

_GEMMA3 = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA3,
    "layer_output_scale": "layer_scalar",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{{expert}}.{part}_proj" for part in PRODUCTS},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_LAYER_INPUTS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA3_27B_LAYERS = 62


def _either(keys: Keys, common: Values) -> Values:
    local = {"rope_theta": keys("rope.freq_base_swa", Positive, 10000.0)}
    ropes = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    cap = keys("final_logit_softcapping", float, 0.0) or None
    return {"rope_parameters": ropes, "final_logit_softcapping": cap, **windows(keys, period=6)}


def _gemma3(keys: Keys, common: Values) -> Values:
    """The file does not hold the queries' scale, and that of the largest model is different."""
    share = common["hidden_size"] // common["num_attention_heads"]
    scalar = share if keys.layers == _GEMMA3_27B_LAYERS else common["head_dim"]
    return _either(keys, common) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: Keys, common: Values) -> Values:
    values, tensors = _either(keys, common), keys.header.tensors
    sizes = {
        "full_attention": common["head_dim"],
        "sliding_attention": keys("attention.key_length_swa", Size),
    }
    heads = zip(values["layer_types"], keys.by_layer("attention.head_count_kv"), strict=False)
    widths = keys.by_layer("feed_forward_length")
    inputs = tensors.get("per_layer_token_embd.weight")
    return values | {
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": count}
            for layer, (kind, count) in enumerate(heads)
        },
        "attention_k_eq_v": any(
            name.endswith(".attn_k.weight") and name.replace("_k", "_v") not in tensors
            for name in tensors
        ),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": "num_experts" in common,
        "top_k_experts": common.get("num_experts_per_tok"),
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": inputs and inputs.shape[0],
        # No file says so, but only the small models read an image's tokens in one direction.
        "use_bidirectional_attention": None if inputs else "vision",
    }


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _GEMMA3, _gemma3, norms_plus_one),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _gemma4, outer_names=_LAYER_INPUTS),
}

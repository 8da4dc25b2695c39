"""A GGUF file's tensors under transformers' names."""

import re
from collections.abc import Iterator
from dataclasses import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS
from inspan.checkpoint.tensors import StoredTensor, Tensors, TiledHeads
from inspan.core.errors import Cause, InspanError

_NAME = re.compile(
    r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<part>(?:nextn\.)?\w+)(?:\.(?P<kind>weight|bias))?"
)
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": "mlp.experts.{expert}.down_proj",
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_HYBRID_WITH_EXPERTS = {
    **_DELTA_NET,
    **_EXPERTS,
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_MTP_HEAD = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_MTP_HEADS = {
    "glm4_moe": {
        **{f"nextn.{part}": f"mtp.layers.0.{part}" for part in ("eh_proj", "enorm", "hnorm")},
        "nextn.shared_head_norm": "mtp.layers.0.shared_head.norm",
    }
}
_BY_MODEL_TYPE = {
    "glm4_moe": {
        **_EXPERTS,
        **{f"ffn_{p}_shexp": f"mlp.shared_experts.{p}_proj" for p in ("gate", "up", "down")},
        "exp_probs_b": "mlp.gate.e_score_correction_bias",
    },
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
    },
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _HYBRID_WITH_EXPERTS,
    "qwen3_next": _HYBRID_WITH_EXPERTS
    | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
    "gpt_oss": _EXPERTS | {"ffn_gate_inp": "mlp.router", "attn_sinks": "self_attn.sinks"},
    "gemma3_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_INTERLEAVED_TYPES = ("llama", "mixtral", "ministral3")
_PLUS_ONE_TYPES = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_MOST_EXPERTS = 1024


def renamed_tensors(header: Header, config: Config) -> Tensors:
    in_layers = _IN_LAYERS | _BY_MODEL_TYPE.get(config.get("model_type", str), {})
    mtp_head = _MTP_HEADS.get(config.get("model_type", str), _MTP_HEAD)
    layers = config.get("num_hidden_layers", Size)
    drafting_layers = config.get("mtp_num_hidden_layers", int, 0)
    renamed: Tensors = {}
    for name, layer, part, kind, tensor in _parts(header, config):
        known, prefix = (in_layers, f"model.layers.{layer}.") if layer else (_OUTSIDE_LAYERS, "")
        if layer and 0 <= (depth := int(layer) - layers) < drafting_layers:
            known, prefix = (mtp_head, "") if "nextn" in part else (known, "mtp.layers.0.")
            if depth or part not in known:  # one layer drafts, with the model's own vocabulary
                continue
        if part not in known:
            raise InspanError(
                Cause.MODEL_UNSUPPORTED,
                f"{tensor.path} has the tensor {name[:80]!r}, which Inspan has no place for.",
                "Use a file that a recent llama.cpp converted.",
            )
        own = f"{prefix}{known[part]}.{kind}"
        if "{expert}" in own:
            renamed |= {own.format(expert=e): one for e, one in enumerate(_unstacked(name, tensor))}
        else:
            renamed[own] = _as_converted(part, tensor, config)
    return renamed


def _parts(header: Header, config: Config) -> Iterator[tuple[str, str, str, str, StoredTensor]]:
    """Each tensor's name, layer, part and kind. Those that were fused come apart."""
    for name, tensor in header.tensors.items():
        if name == ROPE_DIVISORS:  # the config has taken it in
            continue
        found = _NAME.fullmatch(name)
        layer, part, kind = found.groups("") if found else ("", "", "")
        kind = "weight" if part in ("ssm_a", "ssm_dt", "exp_probs_b") else kind
        is_delta_net = f"blk.{layer}.ssm_out.weight" in header.tensors
        start, rows = 0, _fused_rows(part, is_delta_net, config)
        if rows and sum(rows.values()) != tensor.shape[0]:
            raise damaged(tensor.path, f"gives {name!r} the shape {list(tensor.shape)}")
        for own, count in rows.items():
            yield name, layer, own, kind, tensor.rows(start, start + count)
            start += count
        if part == "ffn_gate_up_exps" and len(tensor.shape) > 1:
            gate, up = _halves_of_each(tensor)
            yield name, layer, "ffn_gate_exps", kind, gate
            yield name, layer, "ffn_up_exps", kind, up
        elif not rows:
            yield name, layer, part, kind, tensor


def _fused_rows(part: str, is_delta_net: bool, config: Config) -> dict[str, int]:
    is_hybrid = config.has("linear_num_value_heads")  # whose queries each come with a gate
    if is_delta_net and is_hybrid:
        heads = config.get("linear_num_value_heads", Size)
        values = heads * config.get("linear_value_head_dim", Size)
        fused = {
            "attn_qkv_gate": {"attn_qkv": _delta_keys(config) + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }
        return fused.get(part, {})
    if part != "attn_qkv":
        return {}
    size = config.get("head_dim", Size)
    keys = config.get("num_key_value_heads", Size) * size
    queries = config.get("num_attention_heads", Size) * size * (1 + is_hybrid)
    return {"attn_q": queries, "attn_k": keys, "attn_v": keys}


def _halves_of_each(stack: StoredTensor) -> list[StoredTensor]:
    experts, rows, *columns = stack.shape
    half = replace(
        stack, shape=(experts, rows // 2, *columns), size=stack.size // 2, strides=stack.steps
    )
    return [half, replace(half, offset=half.offset + rows // 2 * stack.steps[1])]


def _unstacked(name: str, stack: StoredTensor) -> list[StoredTensor]:
    if len(stack.shape) != (2 if name.endswith(".bias") else 3) or stack.shape[0] > _MOST_EXPERTS:
        raise damaged(stack.path, f"gives {name!r} the shape {list(stack.shape)}")
    return [stack.at(expert) for expert in range(stack.shape[0])]


def _as_converted(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    """With what the converter did to it, which loading undoes."""
    model_type = config.get("model_type", str)
    if part in ("attn_q", "attn_k") and model_type in _INTERLEAVED_TYPES:
        return replace(tensor, interleaved_head=config.get("head_dim", Size))
    if part == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:  # llama-quantize drops the 1
        return replace(tensor, shape=(1, *tensor.shape))
    if part in _DELTA_NET:
        encoded = replace(tensor, encoding="minus_exp") if part == "ssm_a" else tensor
        return replace(encoded, tiled=_tiled_heads(part, config))
    is_plus_one = part.endswith("norm") and model_type in _PLUS_ONE_TYPES
    return replace(tensor, encoding="plus_one") if is_plus_one else tensor


def _tiled_heads(part: str, config: Config) -> TiledHeads | None:
    key_heads = config.get("linear_num_key_heads", Size)
    per_key = config.get("linear_num_value_heads", Size) // key_heads
    if per_key < 2 or part == "ssm_norm" or config.get("model_type", str) == "qwen3_next":
        return None
    is_wide = part in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
    return TiledHeads(
        dimension=int(part == "ssm_out"),
        start=_delta_keys(config) if part in ("attn_qkv", "ssm_conv1d") else 0,
        key_heads=key_heads,
        per_key=per_key,
        size=config.get("linear_value_head_dim", Size) if is_wide else 1,
    )


def _delta_keys(config: Config) -> int:
    """The rows of queries and keys, which lie before the values'."""
    rows: int = (
        2 * config.get("linear_num_key_heads", Size) * config.get("linear_key_head_dim", Size)
    )
    return rows

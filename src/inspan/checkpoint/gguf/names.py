"""A GGUF file's tensors under transformers' names."""

import re
from dataclasses import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import Cause, InspanError

_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<part>\w+)\.(?P<kind>weight|bias)")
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
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_BY_MODEL_TYPE = {
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
    },
    "qwen3_moe": {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
        "ffn_up_exps": "mlp.experts.{expert}.up_proj",
        "ffn_down_exps": "mlp.experts.{expert}.down_proj",
    },
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_INTERLEAVED_TYPES = ("llama", "mixtral", "ministral3")
_MOST_EXPERTS = 1024


def renamed_tensors(header: Header, config: Config) -> Tensors:
    model_type = config.get("model_type", str)
    in_layers = _IN_LAYERS | _BY_MODEL_TYPE.get(model_type, {})
    renamed = {}
    for name, tensor in header.tensors.items():
        if name == ROPE_DIVISORS:  # which the config has taken in
            continue
        found = _NAME.fullmatch(name)
        known = in_layers if found and found["layer"] else _OUTSIDE_LAYERS
        if not found or found["part"] not in known:
            raise InspanError(
                Cause.MODEL_UNSUPPORTED,
                f"{tensor.path} has the tensor {name[:80]!r}, which Inspan has no place for.",
                "Use a file that a recent llama.cpp converted.",
            )
        layer, part, kind = found.groups()
        own = f"model.layers.{layer}.{known[part]}.{kind}" if layer else f"{known[part]}.{kind}"
        if part in ("attn_q", "attn_k") and model_type in _INTERLEAVED_TYPES:
            tensor = replace(tensor, interleaved_head=config.get("head_dim", Size))
        if part.endswith("norm") and model_type == "gemma3_text":
            tensor = replace(tensor, plus_one=True)
        if "{expert}" not in own:
            renamed[own] = tensor
        elif len(tensor.shape) == 3 and tensor.shape[0] <= _MOST_EXPERTS:
            renamed |= {own.format(expert=e): tensor.at(e) for e in range(tensor.shape[0])}
        else:
            raise damaged(tensor.path, f"gives {name!r} the shape {list(tensor.shape)}")
    return renamed

"""A GGUF file's tensors under transformers' names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.gguf.architectures import ARCHITECTURES, architecture_name
from inspan.checkpoint.gguf.architectures.common import PRODUCTS, Architecture, Keys
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.rope import ROPE_DIVISORS
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import Cause, InspanError

_NAME = re.compile(
    r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<part>.*?)(?:\.(?P<kind>weight|bias|scale))?", re.DOTALL
)
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in PRODUCTS},
}
_MOST_EXPERTS = 1024


def renamed_tensors(header: Header, config: Config) -> Tensors:
    keys = Keys(header, architecture_name(header.metadata))
    architecture = ARCHITECTURES[keys.architecture]
    in_layers = {**_IN_LAYERS, **architecture.names}
    outside = {**_OUTSIDE_LAYERS, **architecture.outer_names}
    layers = config.get("num_hidden_layers", Size)
    drafting_layers = config.get("mtp_num_hidden_layers", int, 0)
    renamed: Tensors = {}
    for name, layer, part, kind, tensor in _parts(header, architecture, config):
        if not layer:
            own = _name_in(outside, "", part, kind)
        elif not 0 <= (depth := int(layer) - layers) < drafting_layers:
            own = _name_in(in_layers, f"model.layers.{layer}.", part, kind)
        else:  # one layer drafts, with the model's own vocabulary
            own = _name_in(architecture.mtp_names, "", part, kind)
            own = own or _name_in(in_layers, "mtp.layers.0.", part, kind)
            if depth or not own or not architecture.mtp_names:
                continue
        if not own:
            raise InspanError(
                Cause.MODEL_UNSUPPORTED,
                f"{tensor.path} has the tensor {name[:80]!r}, which Inspan has no place for.",
                "Use another GGUF file of this model, or its safetensors.",
            )
        if "{expert}" in own:
            renamed |= {own.format(expert=e): one for e, one in enumerate(_unstacked(name, tensor))}
        else:
            renamed[own] = architecture.converted(part, tensor, config)
    return architecture.rearranged(renamed, keys)


def _name_in(names: Mapping[str, str], prefix: str, part: str, kind: str) -> str | None:
    if whole := names.get(f"{part}.{kind}"):
        return prefix + whole
    return f"{prefix}{names[part]}.{kind}" if part in names and kind != "scale" else None


def _parts(
    header: Header, architecture: Architecture, config: Config
) -> Iterator[tuple[str, str, str, str, StoredTensor]]:
    """Each tensor's name, layer, part and kind. Those that were fused come apart."""
    by_layer = config.get("per_layer_config", dict, {})
    for name, tensor in header.tensors.items():
        if name == ROPE_DIVISORS:  # the config has taken it in
            continue
        found = _NAME.fullmatch(name)
        assert found
        layer, part, kind = found["layer"], found["part"], found["kind"] or "weight"
        is_recurrent = f"blk.{layer}.ssm_out.weight" in header.tensors
        rows = architecture.fused_rows(
            part, is_recurrent, config.changed(**by_layer.get(layer, {}))
        )
        if rows and sum(rows.values()) != tensor.shape[0]:
            raise damaged(tensor.path, f"gives {name!r} the shape {list(tensor.shape)}")
        start = 0
        for own, count in rows.items():
            yield name, layer, own, kind, tensor.rows(start, start + count)
            start += count
        if part == "ffn_gate_up_exps" and len(tensor.shape) > 1:
            gate, up = _halves_of_each(tensor)
            yield name, layer, "ffn_gate_exps", kind, gate
            yield name, layer, "ffn_up_exps", kind, up
        elif not rows:
            yield name, layer, part, kind, tensor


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

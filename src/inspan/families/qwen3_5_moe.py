"""Qwen3.5 with experts in every layer, and beside them one that all tokens share."""

from functools import partial

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.families import qwen3_5, qwen3_moe
from inspan.families.common import Family, read_experts, require, unsupported

WEIGHT_NAMES = {
    **qwen3_moe.WEIGHT_NAMES,
    **qwen3_5.WEIGHT_NAMES,
    "shared_router": "model.layers.{layer}.mlp.shared_expert_gate",
    "shared_gate": "model.layers.{layer}.mlp.shared_expert.gate_proj",
    "shared_up": "model.layers.{layer}.mlp.shared_expert.up_proj",
    "shared_down": "model.layers.{layer}.mlp.shared_expert.down_proj",
}
_FUSED = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


def read_spec(config: Config) -> ModelSpec:
    require(config, norm_topk_prob=True)
    if config.get("mlp_only_layers", list[int], []):
        raise unsupported("layers without experts in this family")
    width = config.get("moe_intermediate_size", Size)
    experts = replace(
        read_experts(config, width, renormalise=True),
        shared_width=config.get("shared_expert_intermediate_size", Size),
    )
    spec = qwen3_5.read_spec(config.changed(intermediate_size=width))
    layers = tuple(replace(one, feed_forward=experts) for one in spec.layers)
    mtp_layer = replace(spec.mtp_layer, feed_forward=experts) if spec.mtp_layer else None
    return replace(spec, layers=layers, mtp_layer=mtp_layer)


def arrange(tensors: Tensors) -> Tensors:
    return experts_apart(qwen3_5.arrange(tensors))


def experts_apart(tensors: Tensors) -> Tensors:
    """The makers' files hold each layer's experts in two tensors, and other files apart."""
    arranged = {}
    for name, tensor in tensors.items():
        experts, _, last = name.rpartition(".")
        fused = last.removesuffix("_scale_inv")  # fp8's scales lie in stacks too
        if fused not in _FUSED or len(tensor.shape) != 3:
            arranged[name] = tensor
            continue
        kind = last.replace(fused, "weight")
        for index in range(tensor.shape[0]):
            names = [f"{experts}.{index}.{part}.{kind}" for part in _FUSED[fused]]
            arranged.update(zip(names, tensor.at(index).split(len(names)), strict=True))
    return arranged


FAMILY = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    arrange,
    qwen3_5.mtp_names(WEIGHT_NAMES),
)
WITH_IMAGES = Family(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    partial(qwen3_5.read_with_images, read_spec),
    WEIGHT_NAMES,
    arrange,
    FAMILY.mtp_names,
)

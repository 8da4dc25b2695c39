"""Qwen3-Next: the layers of Qwen3.5 with experts, whose delta nets' projections are fused."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import DeltaNetSpec, ModelSpec
from inspan.families import qwen3_5, qwen3_5_moe
from inspan.families.common import Family, unsupported

WEIGHT_NAMES = {
    **qwen3_5_moe.WEIGHT_NAMES,
    "delta_inputs": "model.layers.{layer}.linear_attn.in_proj_qkvz",
    "delta_gates": "model.layers.{layer}.linear_attn.in_proj_ba",
}


def read_spec(config: Config) -> ModelSpec:
    if config.get("decoder_sparse_step", Size, 1) != 1:
        raise unsupported("layers without experts in this family")
    # The published checkpoints have an MTP head, which their configs do not mention.
    heads = config.get("num_nextn_predict_layers", int, 1)
    spec = qwen3_5_moe.read_spec(config.with_defaults(mtp_num_hidden_layers=heads))
    is_fused = config.get("fused_qkvz", bool, True)  # llama.cpp's converter takes them apart
    layers = (
        replace(layer, mixer=replace(layer.mixer, fused_inputs=is_fused, fused_gates=True))
        if isinstance(layer.mixer, DeltaNetSpec)
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


FAMILY = Family(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    qwen3_5_moe.arrange,
    qwen3_5.mtp_names(WEIGHT_NAMES),
)

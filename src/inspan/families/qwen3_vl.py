"""Qwen3-VL: Qwen3, dense or with experts, whose first layers also take features from the tower."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import AttentionSpec, ModelSpec
from inspan.families import qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen_vision
from inspan.families.common import Family, require, unsupported
from inspan.families.text_part import text_config
from inspan.families.towers import TEXT_ONLY, tower_config

_MERGER = "vision.deepstack_merger_list.{layer}"
WEIGHT_NAMES = {
    **qwen3_moe.WEIGHT_NAMES,
    **qwen_vision.WEIGHT_NAMES,
    "deepstack_norm": f"{_MERGER}.norm",
    "deepstack_inner": f"{_MERGER}.linear_fc1",
    "deepstack_output": f"{_MERGER}.linear_fc2",
}


def read_spec(read_text: Callable[[Config], ModelSpec], config: Config) -> ModelSpec:
    text = text_config(config).with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    spec = read_text(text)
    rope = text.section("rope_scaling") or text.section("rope_parameters") or text
    require(rope, mrope_interleaved=True)
    pairs = rope.get("mrope_section", tuple[Size, Size, Size], (24, 20, 20))
    attention = spec.layers[0].mixer
    assert isinstance(attention, AttentionSpec) and attention.rope
    attention = replace(attention, rope=replace(attention.rope, axis_pairs=pairs))
    if vision := qwen_vision.read_vision(config.with_defaults(image_token_id=151655)):
        taps = tower_config(config).get("deepstack_visual_indexes", tuple[int, ...], (8, 16, 24))
        if list(taps) != [layer for layer in range(vision.layers) if layer in taps]:
            problem = f"has deepstack_visual_indexes that are not rising and below {vision.layers}"
            raise damaged(config.path, problem)
        if len(taps) >= len(spec.layers):
            raise unsupported("a tower that feeds the decoder's last layer", TEXT_ONLY)
        vision = replace(vision, deepstack=taps)
    return replace(
        spec,
        layers=tuple(replace(layer, mixer=attention) for layer in spec.layers),
        tied_embeddings=config.get("tie_word_embeddings", bool, spec.tied_embeddings),
        vision=vision,
    )


def _read_with_experts(text: Config) -> ModelSpec:
    require(text, norm_topk_prob=True)
    return qwen3_moe.read_spec(text.changed(norm_topk_prob=True))


def arrange(tensors: Tensors) -> Tensors:
    """Qwen's stacks of experts have a row for each input, and transformers' one for each output."""
    turned = {}
    for name, tensor in tensors.items():
        experts = name.rpartition(".")[0]
        up, down = (tensors.get(f"{experts}.{last}") for last in ("gate_up_proj", "down_proj"))
        if up and down and up.shape[1:2] == down.shape[2:] and len(tensor.shape) == 3:
            tensor = tensor.transposed()
        turned[name] = tensor
    return qwen3_5_moe.arrange(turned)


FAMILY = Family(
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    partial(read_spec, qwen3.read_spec),
    WEIGHT_NAMES,
    qwen3_5.arrange,
)
WITH_EXPERTS = Family(
    "qwen3_vl_moe",
    "Qwen3VLMoeForConditionalGeneration",
    partial(read_spec, _read_with_experts),
    WEIGHT_NAMES,
    arrange,
)

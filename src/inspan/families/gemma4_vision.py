"""The config keys and weight names of Gemma 4's vision tower."""

import dataclasses

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.vision import CLIP_BOUNDS, VisionSpec
from inspan.families import towers
from inspan.families.common import unsupported

_LAYER = "vision.encoder.layers.{layer}"
_PRODUCTS = {
    "vision_query": f"{_LAYER}.self_attn.q_proj",
    "vision_key": f"{_LAYER}.self_attn.k_proj",
    "vision_value": f"{_LAYER}.self_attn.v_proj",
    "vision_attention_output": f"{_LAYER}.self_attn.o_proj",
    "vision_gate": f"{_LAYER}.mlp.gate_proj",
    "vision_up": f"{_LAYER}.mlp.up_proj",
    "vision_down": f"{_LAYER}.mlp.down_proj",
}
WEIGHT_NAMES = {
    **{part: f"{name}.linear" for part, name in _PRODUCTS.items()},
    **{f"{part}_{end}": f"{name}.{end}" for part, name in _PRODUCTS.items() for end in CLIP_BOUNDS},
    "vision_patches": "vision.patch_embedder.input_proj",
    "vision_columns": "vision.columns",
    "vision_rows": "vision.rows",
    "vision_mixer_norm": f"{_LAYER}.input_layernorm",
    "vision_query_norm": f"{_LAYER}.self_attn.q_norm",
    "vision_key_norm": f"{_LAYER}.self_attn.k_norm",
    "vision_mixer_post_norm": f"{_LAYER}.post_attention_layernorm",
    "vision_feed_forward_norm": f"{_LAYER}.pre_feedforward_layernorm",
    "vision_feed_forward_post_norm": f"{_LAYER}.post_feedforward_layernorm",
    "vision_mean": "vision.std_bias",
    "vision_scale": "vision.std_scale",
    "projector_output": "vision.embedding_projection",
}
_DEFAULTS = {
    "num_hidden_layers": 16,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "patch_size": 16,
}


def read_vision(config: Config, two_way: bool) -> VisionSpec:
    tower = towers.tower_config(config, **_DEFAULTS)
    tower = tower.changed(
        hidden_act=tower.get("hidden_activation", str, "gelu_pytorch_tanh"),
        layer_norm_eps=tower.get("rms_norm_eps", Positive, 1e-6),
    )
    spec = towers.read_tower(
        tower,
        kind="gemma4",
        side=tower.get("position_embedding_size", Size, 10240),
        merge=tower.get("pooling_kernel_size", Size, 3),
        most_tokens=280,
        image_token=config.get("image_token_id", Size, 258880),
        marks=(config.get("boi_token_id", Size, 255999), config.get("eoi_token_id", Size, 258882)),
        rope_theta=(tower.section("rope_parameters") or tower).get("rope_theta", Positive, 100.0),
        clipped=tower.get("use_clipped_linears", bool, False),
        standardised=tower.get("standardize", bool, False),
        two_way=two_way,
    )
    heads = tower.get("num_key_value_heads", Size, 12), tower.get("head_dim", Size, 64)
    if heads != (spec.heads, spec.hidden_size // spec.heads):
        raise unsupported("a tower whose heads do not split its width evenly", towers.TEXT_ONLY)
    return spec


def tower_tensors(tensors: Tensors) -> Tensors:
    arranged = {
        f"vision.{name.partition('embed_vision.')[2]}": tensor
        for name, tensor in tensors.items()
        if "embed_vision." in name
    }
    for name, tensor in towers.tower_tensors(tensors).items():
        if name.endswith(".position_embedding_table") and tensor.shape[:1] == (2,):
            arranged |= {"vision.columns.weight": tensor.at(0), "vision.rows.weight": tensor.at(1)}
        elif name.endswith((*CLIP_BOUNDS, ".std_bias", ".std_scale")):
            arranged[f"{name}.weight"] = dataclasses.replace(tensor, shape=tensor.shape or (1,))
        else:
            arranged[name] = tensor
    return arranged

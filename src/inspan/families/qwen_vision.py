"""The tower of Qwen3-VL and Qwen3.5, which takes an image whole, at about its own size."""

import math

from inspan.checkpoint.config import Config, Size
from inspan.core.model.vision import VisionSpec
from inspan.families.towers import read_tower, read_tower_theta, tower_config

_LAYER = "vision.blocks.{layer}"
WEIGHT_NAMES = {
    "vision_patches": "vision.patch_embed.proj",
    "vision_positions": "vision.pos_embed",
    "vision_mixer_norm": f"{_LAYER}.norm1",
    "vision_qkv": f"{_LAYER}.attn.qkv",
    "vision_attention_output": f"{_LAYER}.attn.proj",
    "vision_feed_forward_norm": f"{_LAYER}.norm2",
    "vision_up": f"{_LAYER}.mlp.linear_fc1",
    "vision_down": f"{_LAYER}.mlp.linear_fc2",
    "projector_norm": "vision.merger.norm",
    "projector_inner": "vision.merger.linear_fc1",
    "projector_output": "vision.merger.linear_fc2",
}
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
}
_MOST_TOKENS = 16384  # what the published preprocessor configs allow


def read_vision(config: Config) -> VisionSpec | None:
    if not config.has("vision_config"):
        return None
    tower = tower_config(config, **_DEFAULTS)
    return read_tower(
        tower.changed(
            num_hidden_layers=tower.get("depth", Size, 27),
            num_attention_heads=tower.get("num_heads", Size, 16),
        ),
        kind="qwen3_5",
        side=math.isqrt(tower.get("num_position_embeddings", Size, 2304)),
        merge=tower.get("spatial_merge_size", Size, 2),
        most_tokens=_MOST_TOKENS,
        image_token=config.get("image_token_id", Size, 248056),
        frames=tower.get("temporal_patch_size", Size, 2),
        rope_theta=read_tower_theta(tower),
    )

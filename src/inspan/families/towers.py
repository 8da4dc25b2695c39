"""What families that take images share: a tower's config keys and weight names."""

import re
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.vision import TowerActivation, VisionSpec
from inspan.families.common import unsupported

TEXT_ONLY = "Pass --language-model-only to serve the model without images."
_ACTIVATIONS: dict[str, TowerActivation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}
_PREFIX = re.compile(
    r"(model\.)?(vision|vision_tower|vision_model|visual|multi_modal_projector|connector)\."
    r"(vision_model\.)?"
)
_LAYER = "vision.encoder.layers.{layer}"
SIGLIP_WEIGHT_NAMES = {
    "vision_patches": "vision.embeddings.patch_embedding",
    "vision_positions": "vision.embeddings.position_embedding",
    "vision_mixer_norm": f"{_LAYER}.layer_norm1",
    "vision_query": f"{_LAYER}.self_attn.q_proj",
    "vision_key": f"{_LAYER}.self_attn.k_proj",
    "vision_value": f"{_LAYER}.self_attn.v_proj",
    "vision_attention_output": f"{_LAYER}.self_attn.out_proj",
    "vision_feed_forward_norm": f"{_LAYER}.layer_norm2",
    "vision_up": f"{_LAYER}.mlp.fc1",
    "vision_down": f"{_LAYER}.mlp.fc2",
    "vision_final_norm": "vision.post_layernorm",
}
SIGLIP_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 16,
}


def tower_tensors(tensors: Tensors) -> Tensors:
    """The tower's and the projector's, under one prefix for all the ways of saving them."""
    return {
        f"vision.{name[prefix.end() :]}": tensor
        for name, tensor in tensors.items()
        if (prefix := _PREFIX.match(name))
    }


def tower_config(config: Config, **defaults: Any) -> Config:
    return Config(config.path, config.get("vision_config", dict)).with_defaults(**defaults)


def read_tower(tower: Config, **own: Any) -> VisionSpec:
    """`own` is the fields that each family works out in its own way."""
    spec = VisionSpec(
        layers=tower.get("num_hidden_layers", Size),
        hidden_size=tower.get("hidden_size", Size),
        heads=tower.get("num_attention_heads", Size),
        width=tower.get("intermediate_size", Size),
        activation=read_tower_activation(tower, "hidden_act"),
        norm_eps=tower.get("layer_norm_eps", Positive, 1e-6),
        patch_size=tower.get("patch_size", Size),
        **own,
    )
    if spec.hidden_size % (spec.heads * (4 if spec.rope_theta else 1)):
        problem = f"cannot split a tower of size {spec.hidden_size} among {spec.heads} heads"
        raise damaged(tower.path, problem)
    return spec


def read_side(tower: Config, divisor: int = 1) -> int:
    """Patches along the tower's square."""
    side: int = tower.get("image_size", Size) // tower.get("patch_size", Size)
    if not side or side % divisor:
        raise unsupported(f"a tower that divides rows of {side} patches by {divisor}", TEXT_ONLY)
    return side


def read_tower_activation(config: Config, key: str) -> TowerActivation:
    name = config.get(key, str, "gelu")
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r} in a vision tower", TEXT_ONLY)
    return _ACTIVATIONS[name]


def read_tower_theta(tower: Config) -> float:
    theta: float = (tower.section("rope_parameters") or tower).get("rope_theta", Positive, 1e4)
    return theta

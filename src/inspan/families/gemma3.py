"""Gemma 3: five window layers to each full one, and a norm on both sides of every block."""

import math

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import (
    AttentionSpec,
    GatedMlpSpec,
    LayerSpec,
    ModelSpec,
    QueryScale,
    RopeSpec,
)
from inspan.core.model.vision import VisionSpec
from inspan.families import qwen3, towers
from inspan.families.common import Family, mixed_layers, read_activation, require, unsupported
from inspan.families.dense import dense_decoder
from inspan.families.rope import read_rope
from inspan.families.text_part import text_config, text_tensors

WEIGHT_NAMES = {
    **qwen3.WEIGHT_NAMES,
    "mixer_post_norm": "model.layers.{layer}.post_attention_layernorm",
    "feed_forward_norm": "model.layers.{layer}.pre_feedforward_layernorm",
    "feed_forward_post_norm": "model.layers.{layer}.post_feedforward_layernorm",
}
_TOWER_NAMES = {
    **towers.SIGLIP_WEIGHT_NAMES,
    "projector_norm": "vision.mm_soft_emb_norm",
    "projector_output": "vision.mm_input_projection",
}
# Google's configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    require(config, use_bidirectional_attention=False)
    if config.has("final_logit_softcapping") or config.has("attn_logit_softcapping"):
        raise unsupported("soft-capped logits")
    bias = config.get("attention_bias", bool, False)
    plain = config.changed(
        layer_types=None, hidden_act=None, rope_scaling=None, rope_parameters=None
    )
    spec = dense_decoder(
        plain, default_length=131072, qkv_bias=bias, output_bias=bias, qk_norm=True
    )

    mixer = spec.layers[0].mixer
    assert isinstance(mixer, AttentionSpec)
    if (ratio := mixer.head_size / config.get("query_pre_attn_scalar", Positive)) != 1:
        mixer = replace(mixer, query_scale=QueryScale(ratio**0.5))
    global_rope, local_rope = _read_ropes(config, spec.max_length)
    activation = read_activation(config, "hidden_activation")
    mlp = GatedMlpSpec(config.get("intermediate_size", Size), activation=activation)
    window = config.get("sliding_window", Size)
    period = config.get("sliding_window_pattern", Size, 6)
    full = LayerSpec(replace(mixer, rope=global_rope), mlp)
    sliding = LayerSpec(replace(mixer, rope=local_rope, window=window), mlp)
    return replace(
        spec,
        layers=mixed_layers(config, full, sliding, "sliding_attention", period),
        dtype="bfloat16" if spec.dtype == "float16" else spec.dtype,  # its values overflow float16
        norm="rms_plus_one",
        post_norms=True,
        embedding_scale=spec.hidden_size**0.5,
    )


def _read_ropes(config: Config, max_length: int) -> tuple[RopeSpec, RopeSpec]:
    """Of the full layers and of the window layers. `rope_scaling` is for the first alone."""
    by_type = config.get("rope_parameters", dict[str, dict[str, object] | None], {})
    full = Config(config.path, by_type.get("full_attention") or {})
    full = full.changed(**config.get("rope_scaling", dict, {}))
    sliding = Config(config.path, by_type.get("sliding_attention") or {})
    full = full.with_defaults(rope_theta=config.get("rope_theta", Positive, 1e6))
    sliding = sliding.with_defaults(rope_theta=config.get("rope_local_base_freq", Positive, 1e4))
    return read_rope(full, max_length), read_rope(sliding, max_length)


def _read_with_images(config: Config) -> ModelSpec:
    tied = config.get("tie_word_embeddings", bool, True)
    spec = read_spec(text_config(config).changed(tie_word_embeddings=tied))
    return replace(spec, vision=_read_vision(config) if config.has("vision_config") else None)


def _read_vision(config: Config) -> VisionSpec:
    tower = towers.tower_config(config, **towers.SIGLIP_DEFAULTS)
    tokens_along = math.isqrt(config.get("mm_tokens_per_image", Size, 256))
    side = towers.read_side(tower, tokens_along)
    image, begin, end = (
        config.get(f"{name}_token_index", Size, config.get(f"{name}_token_id", Size, default))
        for name, default in (("image", 262144), ("boi", 255999), ("eoi", 256000))
    )
    return towers.read_tower(
        tower,
        kind="gemma3",
        side=side,
        merge=side // tokens_along,
        most_tokens=tokens_along**2,
        image_token=image,
        marks=(begin, end),
    )


def _arrange(tensors: Tensors) -> Tensors:
    tower = towers.tower_tensors(tensors)
    if projection := tower.pop("vision.mm_input_projection_weight", None):
        tower["vision.mm_input_projection.weight"] = projection.transposed()
    return text_tensors(tensors) | tower


FAMILY = Family("gemma3_text", "Gemma3ForCausalLM", read_spec, WEIGHT_NAMES)
WITH_IMAGES = Family(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    _read_with_images,
    WEIGHT_NAMES | _TOWER_NAMES,
    _arrange,
)

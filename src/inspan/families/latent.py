"""The decoder with latent attention that DeepSeek's families and their descendants start from."""

import math

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import AttentionSpec, LatentAttentionSpec, ModelSpec, RopeSpec
from inspan.families import routed
from inspan.families.common import require, unsupported
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder

_ATTENTION = "model.layers.{layer}.self_attn"
WEIGHT_NAMES = {
    **LLAMA_WEIGHT_NAMES,
    **routed.EXPERT_NAMES,
    "query_down": f"{_ATTENTION}.q_a_proj",
    "query_norm": f"{_ATTENTION}.q_a_layernorm",
    "query_up": f"{_ATTENTION}.q_b_proj",
    "latent_down": f"{_ATTENTION}.kv_a_proj_with_mqa",
    "latent_norm": f"{_ATTENTION}.kv_a_layernorm",
    "latent_up": f"{_ATTENTION}.kv_b_proj",
}
_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# Implied, for training, or naming the code that a built-in family stands for.
_IDLE = ("qk_head_dim", "aux_loss_alpha", "seq_aux", "ep_size", "auto_map")
_MOST = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}  # that the kernels' tiles have room for


def latent_decoder(config: Config, default_length: int) -> ModelSpec:
    """Identical layers of latent attention and a SiLU-gated feed-forward."""
    config = config.with_defaults(**_DEFAULTS)
    require(config, attention_bias=False, mlp_bias=False)
    for key, most in _MOST.items():
        if config.get(key, Size) > most:
            raise unsupported(f"latent attention with a {key} above {most}")
    plain, rotary = config.get("qk_nope_head_dim", Size), config.get("qk_rope_head_dim", Size)
    for key in _IDLE:
        config.has(key)
    dense = dense_decoder(config.changed(head_dim=rotary), default_length=default_length)
    usual = dense.layers[0].mixer
    assert isinstance(usual, AttentionSpec) and usual.rope
    if usual.kv_heads != usual.heads:
        raise damaged(config.path, "has fewer KV heads than heads, which latent attention cannot")
    mixer = LatentAttentionSpec(
        heads=usual.heads,
        latent_size=config.get("kv_lora_rank", Size),
        query_rank=config.get("q_lora_rank", Size, 0),
        plain_size=plain,
        rotary_size=rotary,
        value_size=config.get("v_head_dim", Size),
        rope=usual.rope,
        interleaved=config.get("rope_interleave", bool, True),
        score_scale=_mscale(config, usual.rope) ** 2 / math.sqrt(plain + rotary),
    )
    return replace(dense, layers=(replace(dense.layers[0], mixer=mixer),) * len(dense.layers))


def _mscale(config: Config, rope: RopeSpec) -> float:
    """YaRN's gain on the whole of each query and key. The rope's amplitude has the rest."""
    scaling = config.section("rope_scaling") or config.section("rope_parameters") or config
    weight: float = scaling.get("mscale_all_dim", float, 0.0)
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1.0))

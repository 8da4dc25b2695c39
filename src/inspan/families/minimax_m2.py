"""MiniMax-M2: experts chosen by sigmoids, and query and key norms that span all heads."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import LayerSpec, ModelSpec
from inspan.families import mixtral, qwen3, routed
from inspan.families.common import Family, read_experts, require, unsupported
from inspan.families.dense import dense_decoder

WEIGHT_NAMES = {
    **qwen3.WEIGHT_NAMES,
    **mixtral.WEIGHT_NAMES,
    "score_bias": "model.layers.{layer}.block_sparse_moe.e_score_correction_bias",
}
_FIXED = {"scoring_func": "sigmoid", "qk_norm_type": "per_layer", "shared_intermediate_size": 0}
# Published configs keep these from MiniMax-M1, or for MTP heads. No code for M2 reads them.
_IDLE = [
    "layernorm_full_attention_beta",
    "layernorm_linear_attention_beta",
    "layernorm_mlp_beta",
    "mlp_intermediate_size",
    "shared_moe_mode",
    "use_mtp",
    "num_mtp_modules",
]


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=128,
        rope_theta=5e6,
        torch_dtype="bfloat16",  # the first published configs name no type
    )
    require(config, use_qk_norm=True, use_routing_bias=True)
    for key, value in _FIXED.items():
        if (found := config.get(key, type(value), value)) != value:
            raise unsupported(f"this family with {key} set to {found!r}")
    if set(config.get("attn_type_list", list[int], [])) - {1}:
        raise unsupported("linear attention in this family")
    for key in _IDLE:
        config.has(key)
    if turning := config.get("rotary_dim", Size, None):
        config = config.with_defaults(partial_rotary_factor=turning / config.get("head_dim", Size))
    dense = dense_decoder(config, default_length=196608, partial_rope=True)
    experts = read_experts(config, config.get("intermediate_size", Size), renormalise=True)
    layer = LayerSpec(
        replace(dense.layers[0].mixer, joint_qk_norm=True),
        replace(experts, sigmoid=True, score_bias=True),
    )
    return replace(dense, layers=(layer,) * len(dense.layers))


FAMILY = Family("minimax_m2", "MiniMaxM2ForCausalLM", read_spec, WEIGHT_NAMES, routed.arrange)

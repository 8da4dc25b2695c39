"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek's experts and MTP head."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families import qwen3, routed
from inspan.families.common import Family
from inspan.families.dense import dense_decoder

WEIGHT_NAMES = {**qwen3.WEIGHT_NAMES, **routed.EXPERT_NAMES}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        n_shared_experts=1,
        first_k_dense_replace=1,
    )
    dense = dense_decoder(
        config,
        default_length=131072,
        qkv_bias=config.get("attention_bias", bool, False),
        qk_norm=config.get("use_qk_norm", bool, False),
        partial_rope=True,
    )
    return routed.with_mtp_head(config, routed.with_routed_experts(config, dense))


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    routed.arrange,
    routed.mtp_names(WEIGHT_NAMES),
)

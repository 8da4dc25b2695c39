"""GLM-4.7-Flash: DeepSeek V3's layers, with a list of those that have experts."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families import routed
from inspan.families.common import Family
from inspan.families.latent import WEIGHT_NAMES, latent_decoder

_DEFAULTS = {
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    dense = latent_decoder(config, default_length=202752)
    return routed.with_mtp_head(config, routed.with_listed_experts(config, dense))


FAMILY = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    routed.arrange,
    routed.mtp_names(WEIGHT_NAMES),
)

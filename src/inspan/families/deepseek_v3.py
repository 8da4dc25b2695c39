"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts that sigmoids choose."""

from dataclasses import replace

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families import routed
from inspan.families.common import Family
from inspan.families.latent import WEIGHT_NAMES, latent_decoder

DEFAULTS = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS)
    dense = latent_decoder(config, default_length=4096)
    return routed.with_mtp_head(config, routed.with_routed_experts(config, dense))


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    routed.arrange,
    routed.mtp_names(WEIGHT_NAMES),
)
KIMI_K2 = replace(FAMILY, model_type="kimi_k2")

"""DeepSeek V2: latent attention, and experts that a softmax chooses."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families import routed
from inspan.families.common import Family, require
from inspan.families.latent import WEIGHT_NAMES, latent_decoder


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(n_routed_experts=64, n_shared_experts=2)
    require(config, norm_topk_prob=False, rope_interleave=True)
    dense = latent_decoder(config, default_length=2048)
    return routed.with_routed_experts(config, dense, sigmoid=False)


FAMILY = Family("deepseek_v2", "DeepseekV2ForCausalLM", read_spec, WEIGHT_NAMES)

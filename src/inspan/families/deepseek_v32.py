"""DeepSeek V3.2: V3, with an indexer in each layer that selects the keys to read."""

from msgspec.structs import asdict, replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import IndexedLatentSpec, IndexerSpec, LatentAttentionSpec, ModelSpec
from inspan.families import deepseek_v3, latent, routed
from inspan.families.common import Family, check_indexer, require

_INDEXER = "model.layers.{layer}.self_attn.indexer"
WEIGHT_NAMES = {
    **latent.WEIGHT_NAMES,
    "index_query": f"{_INDEXER}.wq_b",
    "index_key": f"{_INDEXER}.wk",
    "index_key_norm": f"{_INDEXER}.k_norm",
    "index_weights": f"{_INDEXER}.weights_proj",
}


def read_spec(config: Config, interleaved: bool = False) -> ModelSpec:
    """The class decides how the indexer's rope pairs its values, and the config must agree."""
    config = config.with_defaults(**deepseek_v3.DEFAULTS)
    require(config, rope_interleave=True, indexer_rope_interleave=interleaved)
    dense = latent.latent_decoder(config, default_length=163840)
    usual = dense.layers[0].mixer
    assert isinstance(usual, LatentAttentionSpec)
    if not usual.query_rank:
        raise damaged(config.path, "has no q_lora_rank, which the indexer's queries come from")
    indexer = IndexerSpec(
        heads=config.get("index_n_heads", Size, 64),
        size=config.get("index_head_dim", Size, 128),
        budget=config.get("index_topk", Size, 2048),
        interleaved=interleaved,
    )
    check_indexer(config, indexer, usual.rotary_size)
    layer = replace(dense.layers[0], mixer=IndexedLatentSpec(**asdict(usual), indexer=indexer))
    dense = replace(dense, layers=(layer,) * len(dense.layers))
    return routed.with_mtp_head(config, routed.with_listed_experts(config, dense))


FAMILY = Family(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    read_spec,
    WEIGHT_NAMES,
    routed.arrange,
    routed.mtp_names(WEIGHT_NAMES),
)

"""GLM-5: DeepSeek V3.2's layers, of which some may borrow the selection of the one before."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import ModelSpec
from inspan.families import deepseek_v32, routed
from inspan.families.common import Family

_DEFAULTS = {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
}
_BORROWS = {"full": False, "shared": True, "F": False, "S": True}


def read_spec(config: Config) -> ModelSpec:
    """The MTP head always has an indexer."""
    spec = deepseek_v32.read_spec(config.with_defaults(**_DEFAULTS), interleaved=True)
    config.has("index_share_for_mtp_iteration")  # a shortcut that drafts may take
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, borrows_selection=borrows))
        for layer, borrows in zip(spec.layers, _borrowers(config, len(spec.layers)), strict=True)
    )
    return replace(spec, layers=layers)


def _borrowers(config: Config, count: int) -> list[bool]:
    period = max(config.get("index_topk_freq", int, 1), 1)
    first = config.get("index_skip_topk_offset", int, 2) - 1
    usual = ["shared" if max(index - first, 0) % period else "full" for index in range(count)]
    pattern = config.get("index_topk_pattern", str | list[str], usual)
    types = config.get("indexer_types", list[str], pattern)
    if len(types) != count or set(types) - _BORROWS.keys() or _BORROWS[types[0]]:
        problem = f"needs full or shared in indexer_types, {count} times, and full first"
        raise damaged(config.path, problem)
    return [_BORROWS[kind] for kind in types]


FAMILY = Family(
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    read_spec,
    deepseek_v32.WEIGHT_NAMES,
    routed.arrange,
    deepseek_v32.FAMILY.mtp_names,
)

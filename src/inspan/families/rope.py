"""A config's rope, in either spelling."""

import math

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import RopeSpec
from inspan.families.common import unsupported


def read_rope(config: Config, max_length: int, partial: bool = False) -> RopeSpec:
    """Reads `rope_parameters`, and the older `rope_theta` with `rope_scaling`.

    `partial` is for the families whose rope may turn a part of each head, along three axes.
    """
    rope = config.section("rope_scaling") or config.section("rope_parameters") or config
    theta = rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10000.0))
    scaled = _read_scaling(config, rope, theta, max_length)
    key = "partial_rotary_factor"
    if not partial:
        if any(source.get(key, float, 1.0) != 1.0 for source in (rope, config)):
            raise unsupported("rope on a part of each head in this family")
        return scaled
    share = rope.get(key, Positive, config.get(key, Positive, 1.0))
    axis_pairs = rope.get("mrope_section", tuple[Size, Size, Size], ())
    return replace(scaled, share=share, axis_pairs=axis_pairs)


def _read_scaling(config: Config, rope: Config, theta: float, max_length: int) -> RopeSpec:
    scaling = rope.get("rope_type", str, rope.get("type", str, "default"))
    if scaling == "default":
        return RopeSpec(theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise unsupported(f"the rope scaling {scaling!r}")
    factor = rope.get("factor", Positive)
    key = "original_max_position_embeddings"
    original_length = config.get(key, Size, rope.get(key, Size, max_length))
    if scaling == "linear":
        return RopeSpec(theta, scaling, factor)
    if scaling == "llama3":
        slow, fast = rope.get("low_freq_factor", Positive), rope.get("high_freq_factor", Positive)
        if fast < slow:
            raise damaged(config.path, "has a high_freq_factor below its low_freq_factor")
        return RopeSpec(theta, scaling, factor, original_length, slow, fast)
    return RopeSpec(
        theta,
        scaling,
        factor,
        original_length,
        slow_turns=rope.get("beta_slow", Positive, 1.0),
        fast_turns=rope.get("beta_fast", Positive, 32.0),
        round_ramp=rope.get("truncate", bool, True),
        amplitude=rope.get("attention_factor", Positive, _yarn_amplitude(rope, factor)),
    )


def _yarn_amplitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    scale, scale_all = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    if scale and scale_all:
        return float((1 + growth * scale) / (1 + growth * scale_all))
    return 1 + growth

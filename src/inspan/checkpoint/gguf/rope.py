"""A GGUF file's rope settings, as transformers' `rope_parameters`."""

import math
import os
import struct
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.tensors import StoredTensor

ROPE_DIVISORS = "rope_freqs.weight"
_LLAMA3_LENGTH = 8192
_LLAMA3_RAMP = (1.0, 4.0)
_MOST_DIVISORS = 1024
_STILL = 1e20  # a divisor above this stands for a pair that does not turn, as in Gemma 4
# Not yarn_attn_factor, which llama.cpp ignores too: its converter writes two unlike things there.
_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}


def rope_parameters(
    metadata: Config, architecture: str, head_size: int, divisors: StoredTensor | None
) -> dict[str, Any]:
    def get(key: str, value_type: Any, default: Any = None) -> Any:
        return metadata.get(f"{architecture}.rope.{key}", value_type, default)

    share = get("dimension_count", Size, head_size) / head_size
    if get("scaling.attn_factor", float, 1.0) != 1.0:
        raise unsupported_in(metadata.path, "rope.scaling.attn_factor")
    theta = get("freq_base", Positive, 10000.0)
    scaling = {own: get(f"scaling.{key}", int | float) for key, own in _SCALING_KEYS.items()}
    scaling["factor"] = scaling["factor"] or get("scale_linear", float)  # the older key
    kind = get("scaling.type", str, "linear" if scaling["factor"] else "none")
    if divisors and kind != "none":
        raise unsupported_in(metadata.path, f"both {ROPE_DIVISORS} and {kind} scaling")
    plain = {"rope_theta": theta, "partial_rotary_factor": share, "rope_type": "default"}
    if divisors:
        return plain | _scaling(metadata, _read_divisors(divisors, head_size // 2), theta)
    return plain if kind == "none" else plain | {"rope_type": kind, "mscale": 1.0, **scaling}


def _scaling(metadata: Config, divisors: tuple[float, ...], theta: float) -> dict[str, Any]:
    """The file has what each frequency is divided by. These are the settings that give that."""
    factor, moving = max(divisors), divisors.count(1)
    if factor == 1:
        return {"rope_type": "default"}
    if min(divisors[moving:]) > _STILL:
        return {"rope_type": "proportional", "partial_rotary_factor": moving / len(divisors)}
    turns = [_LLAMA3_LENGTH / math.tau / theta ** (i / len(divisors)) for i in range(len(divisors))]
    # From 1 for a frequency that is left alone, in a straight line to 0 for the most slowed.
    kept = [(factor / divisor - 1) / (factor - 1) for divisor in divisors]
    points = list(zip(turns, kept, strict=True))
    for low, high in (_LLAMA3_RAMP, *_ramp_through(points)):
        if all(abs(min(max((x - low) / (high - low), 0), 1) - y) < 1e-4 for x, y in points):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "original_max_position_embeddings": _LLAMA3_LENGTH,
                "low_freq_factor": low,
                "high_freq_factor": high,
            }
    raise unsupported_in(metadata.path, f"a {ROPE_DIVISORS} that is not of Llama 3's kind")


def _ramp_through(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The two ends of the line that the points between 0 and 1 lie on, if they give one."""
    between = [(x, y) for x, y in points if 0 < y < 1]
    if not between:
        return []
    (fast, most), (slow, least) = between[0], between[-1]
    if fast <= slow or most <= least:
        return []
    width = (fast - slow) / (most - least)
    return [(slow - least * width, slow + (1 - least) * width)]


def _read_divisors(stored: StoredTensor, count: int) -> tuple[float, ...]:
    if stored.dtype == "F32" and stored.shape == (count,) and count <= _MOST_DIVISORS:
        with stored.path.open("rb") as file:
            data = os.pread(file.fileno(), stored.size, stored.offset)
        divisors = struct.unpack(f"<{count}f", data)
        if all(1 <= divisor < math.inf for divisor in divisors):
            return divisors
    raise damaged(stored.path, f"has a broken {ROPE_DIVISORS} ({stored.dtype})")

"""The config of compressed-tensors, which llm-compressor writes."""

from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.quantisation.values import (
    checked_bits,
    checked_group,
    fp4_rule,
    listed_modules,
    module_pattern,
    unsupported,
)
from inspan.core.model.quantisation import Format, Rule, Scheme

_NAME = "compressed-tensors"
_FORMATS: dict[tuple[str, int, str], Format] = {
    ("float", 8, "float-quantized"): "fp8",
    ("float", 8, "naive-quantized"): "fp8",
    ("int", 8, "int-quantized"): "int8",
    ("int", 8, "naive-quantized"): "int8",
    ("float", 4, "mxfp4-pack-quantized"): "mxfp4",
    ("float", 4, "nvfp4-pack-quantized"): "nvfp4",
}


def read_compressed_tensors(config: Config) -> Scheme:
    sparsity = config.section("sparsity_config")
    if sparsity and (layout := sparsity.get("format", str, "dense")) != "dense":
        raise unsupported(f"{_NAME} in the sparse format {layout!r}")
    if config.section("transform_config"):
        raise unsupported(f"{_NAME} with a transform_config")
    groups = config.get("config_groups", dict[str, dict[str, Any]], {})
    sections = (Config(config.path, group) for group in groups.values())
    rules = tuple(_rule(group, config) for group in sections if group.has("weights"))
    return Scheme(_NAME, rules, listed_modules(config, "ignore"), quantises_head=True)


def _rule(group: Config, config: Config) -> Rule:
    listed = group.get("targets", list[str], ["Linear"])
    targets = ["embed_tokens" if target == "Embedding" else target for target in listed]
    patterns = () if "Linear" in targets else tuple(module_pattern(config, t) for t in targets)
    layout = group.get("format", str, config.get("format", str, "pack-quantized"))
    return replace(_storage(group, layout), targets=patterns)


def _storage(group: Config, layout: str) -> Rule:
    weights = Config(group.path, group.get("weights", dict))
    kind, bits = weights.get("type", str, "int"), weights.get("num_bits", int, 8)
    is_packed = (kind, layout) == ("int", "pack-quantized")
    stored: Format | None = "packed" if is_packed else _FORMATS.get((kind, bits, layout))
    if stored is None:
        raise unsupported(f"{_NAME} with {bits}-bit {kind} weights in the format {layout!r}")
    symmetric = weights.get("symmetric", bool, True)
    if stored != "packed" and not symmetric:
        raise unsupported(f"{_NAME} with asymmetric {stored} weights")
    if stored in ("mxfp4", "nvfp4"):
        return fp4_rule(stored, weights.get("group_size", int))
    inputs, is_fp8 = group.section("input_activations"), stored == "fp8"
    rows, columns = _group_shape(weights, is_fp8)
    return Rule(
        stored,
        checked_bits(bits, _NAME),
        checked_group(columns, _NAME),
        rows,
        symmetric,
        static_inputs=bool(is_fp8 and inputs and not inputs.get("dynamic", bool | str, False)),
        act_order=weights.get("actorder", bool | str, False) in (True, "group", "dynamic"),
    )


def _group_shape(weights: Config, is_fp8: bool) -> tuple[int, int]:
    size = weights.get("group_size", int, -1)
    strategy = weights.get("strategy", str, "group")
    if strategy == "block" and is_fp8:
        shape: tuple[int, int] = weights.get("block_structure", tuple[Size, Size])
        return shape
    if strategy not in ("tensor", "channel", "group"):
        raise unsupported(f"{_NAME} with the strategy {strategy!r}")
    return 1, size if strategy == "group" else -1

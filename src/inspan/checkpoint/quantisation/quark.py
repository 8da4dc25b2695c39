"""The config of AMD's Quark."""

from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.quantisation.values import (
    checked_group,
    fp4_rule,
    listed_modules,
    module_pattern,
    unsupported,
)
from inspan.core.model.quantisation import Rule, Scheme

_Layers = dict[str, dict[str, Any]]
# These leave all their work in the weights. Rotations, for one, must also turn the inputs.
_FOLDED_ALGORITHMS = ("awq", "gptq", "gptaq", "autoround", "qronos", "smooth", "autosmoothquant")


def read_quark(config: Config) -> Scheme:
    export = config.section("export")
    if export and (kept := export.get("weight_format", str, "real_quantized")) != "real_quantized":
        raise unsupported(f"Quark's weight_format {kept!r}")
    steps = config.get("algo_config", list[dict[str, Any]] | dict[str, Any], [])
    for step in [steps] if isinstance(steps, dict) else steps:
        if step.get("name") not in _FOLDED_ALGORITHMS:
            raise unsupported(f"Quark's algorithm {step.get('name')!r}")

    rules, skipped = [], list(listed_modules(config, "exclude"))
    for name, layer in config.get("layer_quant_config", _Layers, {}).items():
        if rule := _rule(Config(config.path, layer)):
            rules.append(replace(rule, targets=(module_pattern(config, name),)))
        else:
            skipped.append(module_pattern(config, name))
    by_type = config.get("layer_type_quant_config", _Layers, {})
    general = by_type.get("Linear") or config.get("global_quant_config", dict)
    if rule := _rule(Config(config.path, general)):
        rules.append(rule)
    return Scheme("quark", tuple(rules), tuple(skipped), quantises_head=True)


def _rule(layer: Config) -> Rule | None:
    if isinstance(layer.get("weight", Any, None), list):
        raise unsupported("Quark's weights that are quantised in several stages")
    if layer.has("bias"):
        raise unsupported("Quark's quantised biases")
    if not (weight := layer.section("weight")):
        return None
    kind, shared = weight.get("dtype", str), weight.get("qscheme", str, "")
    if weight.get("is_dynamic", bool, False):
        raise unsupported("Quark's weights that are quantised as they are used")
    if (kind, shared, weight.get("scale_format", str, "")) == ("fp4", "per_group", "e8m0"):
        return fp4_rule("mxfp4", weight.get("group_size", int))
    by_row = shared == "per_channel" and weight.get("ch_axis", int, 0) == 0
    if kind != "fp8_e4m3" or not (by_row or shared in ("per_tensor", "per_block")):
        raise unsupported(f"Quark's {kind} weights with scales {shared.replace('_', ' ')}")
    rows, columns = weight.get("block_size", tuple[Size, Size]) if "block" in shared else (1, -1)
    return Rule("fp8", 8, checked_group(columns, "Quark"), rows, static_inputs=_has_scale(layer))


def _has_scale(layer: Config) -> bool:
    """Whether it stores one scale for fp8 inputs."""
    inputs = layer.get("input_tensors", Any, None)
    fixed = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    return isinstance(inputs, dict) and all(inputs.get(key) == fixed[key] for key in fixed)

"""The config of Intel's AutoRound, which packs its weights as GPTQ or AWQ does."""

from collections import defaultdict
from typing import Any, Literal

from inspan.checkpoint.config import Config
from inspan.checkpoint.quantisation.values import (
    checked_bits,
    checked_group,
    module_pattern,
    targeted,
    unsupported,
)
from inspan.core.model.quantisation import Rule, Scheme

_PACKINGS: dict[str, Literal["awq", "gptq", "gptq_v2"]] = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_UNQUANTISED_BITS = 16


def read_auto_round(config: Config) -> Scheme:
    """`extra_config` gives some modules other settings."""
    if config.get("rotation_config", Any, None):
        raise unsupported("AutoRound with a rotation_config")
    modules, skipped = defaultdict(list), []
    for module, changes in config.get("extra_config", dict[str, dict[str, Any]], {}).items():
        own = config.changed(**{key: value for key, value in changes.items() if value is not None})
        if own.get("bits", int) >= _UNQUANTISED_BITS:
            skipped.append(module_pattern(config, module))
        else:
            modules[_rule(own)].append(module)
    return Scheme("auto-round", (*targeted(modules), _rule(config)), tuple(skipped))


def _rule(config: Config) -> Rule:
    packing = config.get("packing_format", str, config.get("backend", str, "auto"))
    if packing not in _PACKINGS:
        raise unsupported(f"AutoRound in the {packing!r} packing")
    if (kind := config.get("data_type", str, "int")) not in ("int", "int_sym", "int_asym"):
        raise unsupported(f"AutoRound with weights of the type {kind!r}")
    if (inputs := config.get("act_bits", int, _UNQUANTISED_BITS)) < _UNQUANTISED_BITS:
        raise unsupported(f"AutoRound with inputs of {inputs} bits")
    layout, bits = _PACKINGS[packing], checked_bits(config.get("bits", int), "AutoRound")
    if layout == "awq" and bits != 4:
        raise unsupported(f"AWQ with {bits} bits")
    group = checked_group(config.get("group_size", int, 128), "AutoRound")
    return Rule(layout, bits, group, symmetric=layout != "awq" and config.get("sym", bool, True))

"""The config of NVIDIA's ModelOpt."""

from collections import defaultdict
from typing import Any

from inspan.checkpoint.config import Config
from inspan.checkpoint.quantisation.values import fp4_rule, listed_modules, targeted, unsupported
from inspan.core.model.quantisation import Rule, Scheme


def read_modelopt(config: Config) -> Scheme | None:
    config = config.section("quantization") or config
    algorithm = config.get("quant_algo", str, "").upper()
    if not algorithm:  # only the cache is quantised
        return None
    skipped = listed_modules(config, "exclude_modules", "ignore")
    if algorithm != "MIXED_PRECISION":
        return Scheme("modelopt", (_rule(config),), skipped)
    modules = defaultdict(list)
    for module, own in config.get("quantized_layers", dict[str, dict[str, Any]]).items():
        modules[_rule(Config(config.path, own))].append(module)
    return Scheme("modelopt", targeted(modules), skipped, quantises_head=True)


def _rule(config: Config) -> Rule:
    algorithm = config.get("quant_algo", str).upper()
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Rule("fp8", 8, static_inputs=algorithm == "FP8")
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return fp4_rule("nvfp4", config.get("group_size", int, 16))
    raise unsupported(f"ModelOpt's {algorithm}")

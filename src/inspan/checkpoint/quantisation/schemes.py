"""A config's `quantization_config`, and --quantization, as a Scheme."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.quantisation.auto_round import read_auto_round
from inspan.checkpoint.quantisation.compressed_tensors import read_compressed_tensors
from inspan.checkpoint.quantisation.modelopt import read_modelopt
from inspan.checkpoint.quantisation.quark import read_quark
from inspan.checkpoint.quantisation.values import (
    checked_bits,
    checked_group,
    listed_modules,
    module_pattern,
    unsupported,
)
from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.model.quantisation import Rule, Scheme

_RENAME_GPT_OSS_EXPERTS = ("modelopt", "quark", "auto-round")


def read_scheme(config: Config, asked: str | None = None, is_gguf: bool = False) -> Scheme | None:
    """`asked` is --quantization: the checkpoint's own scheme, or fp8 where it has none."""
    scheme = Scheme("gguf") if is_gguf else _stored_scheme(config)
    if scheme is None and asked == "fp8":
        return Scheme("fp8", (Rule("fp8", 8),), while_loading=True)
    own = {scheme.method, *(rule.format for rule in scheme.rules)} if scheme else set()
    if asked and asked not in own:
        raise bad_setting(
            f"--quantization is {asked}, but the checkpoint is "
            + (f"quantised with {scheme.method}." if scheme else "not quantised."),
            "Leave --quantization out. Only fp8 can be made while loading, from 16-bit weights.",
        )
    return scheme


def is_quantised(config: Config) -> bool:
    """By any scheme, known or not."""
    return any(owner.has(key) for owner, key in _places(config))


def _places(config: Config) -> list[tuple[Config, str]]:
    return [
        (config, "quantization_config"),
        (config.section("text_config") or config, "quantization_config"),
        (config, "compression_config"),  # where compressed-tensors first kept it
    ]


def _stored_scheme(config: Config) -> Scheme | None:
    section = next(filter(None, (owner.section(key) for owner, key in _places(config))), None)
    if section is None:
        return None
    producer = section.section("producer")  # ModelOpt's older configs name no method
    method = section.get("quant_method", str, producer.get("name", str, "") if producer else "")
    method = method.lower().replace("_", "-")
    if method not in _READERS:
        name = repr(method) if method else "of a config without a quant_method"
        raise unsupported(f"the quantisation scheme {name}")
    scheme = _READERS[method](section)
    if (
        scheme
        and method in _RENAME_GPT_OSS_EXPERTS
        and config.get("model_type", str, "") == "gpt_oss"
    ):
        seen = f"Inspan does not read gpt-oss's experts as {method} stores them."
        raise InspanError(Cause.MODEL_UNSUPPORTED, seen, "Use OpenAI's checkpoint, or a GGUF file.")
    return scheme


def _skipped(config: Config) -> tuple[str, ...]:
    return listed_modules(config, "modules_to_not_convert", "ignored_layers")


def _read_fp8(config: Config) -> Scheme:
    if (kind := config.get("fmt", str, "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise unsupported(f"fp8 weights of the kind {kind!r}")
    inputs = config.get("activation_scheme", str, "dynamic").lower()
    if inputs not in ("static", "dynamic"):
        raise unsupported(f"fp8 with the activation_scheme {inputs!r}")
    rows, columns = config.get("weight_block_size", tuple[Size, Size], (1, -1))
    rule = Rule("fp8", 8, checked_group(columns, "fp8"), rows, static_inputs=inputs == "static")
    return Scheme("fp8", (rule,), _skipped(config))


def _read_awq(config: Config) -> Scheme:
    version = config.get("version", str, config.get("format", str, "gemm")).lower()
    if version != "gemm":
        raise unsupported(f"AWQ in the {version!r} layout")
    if (bits := config.get("bits", int, config.get("w_bit", int, 4))) != 4:
        raise unsupported(f"AWQ with {bits} bits")
    group = config.get("group_size", int, config.get("q_group_size", int, 128))
    rule = Rule("awq", 4, checked_group(group, "AWQ"), symmetric=False)
    return Scheme("awq", (rule,), _skipped(config))


def _read_gptq(config: Config) -> Scheme:
    """`dynamic` gives some modules other settings, or with "-:" leaves them unquantised."""
    rules, skipped = [], list(_skipped(config))
    for key, changes in config.get("dynamic", dict[str, dict[str, Any]], {}).items():
        pattern = module_pattern(config, "re:" + key.removeprefix("+:").removeprefix("-:"))
        if key.startswith("-:"):
            skipped.append(pattern)
        else:
            rules.append(replace(_gptq_rule(config.changed(**changes)), targets=(pattern,)))
    listed = config.get("modules_in_block_to_quantize", list[list[str] | str], [])
    names = [name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)]
    targets = tuple(module_pattern(config, name) for name in names)
    rules.append(replace(_gptq_rule(config), targets=targets))
    return Scheme("gptq", tuple(rules), tuple(skipped), config.get("lm_head", bool, False))


def _gptq_rule(config: Config) -> Rule:
    layout = config.get("checkpoint_format", str, config.get("format", str, "gptq")).lower()
    layout = "marlin" if config.get("is_marlin_format", bool, False) else layout
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the {layout!r} layout")
    return Rule(
        "gptq" if layout == "gptq" else "gptq_v2",
        checked_bits(config.get("bits", int), "GPTQ"),
        checked_group(config.get("group_size", int, 128), "GPTQ"),
        symmetric=config.get("sym", bool, True),
        act_order=config.get("desc_act", bool, False),
    )


def _read_mxfp4(config: Config) -> Scheme:
    rule = Rule("mxfp4", 4, 32, targets=(module_pattern(config, "experts"),))
    return Scheme("mxfp4", (rule,), _skipped(config))


_READERS: dict[str, Callable[[Config], Scheme | None]] = {
    "fp8": _read_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "mxfp4": _read_mxfp4,
    "modelopt": read_modelopt,
    "quark": read_quark,
    "auto-round": read_auto_round,
}

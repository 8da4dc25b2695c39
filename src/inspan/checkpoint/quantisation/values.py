"""The values that every scheme's config has: widths, group sizes and lists of modules."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged
from inspan.core.errors import Cause, InspanError
from inspan.core.model.quantisation import Rule

_GROUP_UNIT = 32
_FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_TEXT_PREFIX = re.compile(r"language_model\\?\.(?![*+])")  # families drop it from names


def unsupported(what: str) -> InspanError:
    return InspanError(
        Cause.MODEL_UNSUPPORTED,
        f"Inspan does not run {what}.",
        "Use the model's 16-bit, fp8, NVFP4, AWQ, GPTQ, W4A16, W8A16 or GGUF checkpoint.",
    )


def checked_bits(bits: int, scheme: str) -> Literal[4, 8]:
    if bits not in (4, 8):
        raise unsupported(f"{scheme} with {bits} bits")
    return 4 if bits == 4 else 8


def checked_group(size: int, scheme: str) -> int:
    """Configs give a whole row as -1."""
    if size != -1 and (size <= 0 or size % _GROUP_UNIT):
        raise unsupported(f"{scheme} in groups of {size}, only in multiples of {_GROUP_UNIT}")
    return max(size, 0)


def fp4_rule(kind: Literal["mxfp4", "nvfp4"], group: int) -> Rule:
    if group != _FP4_GROUPS[kind]:
        raise unsupported(f"{kind.upper()} in groups of {group}, only of {_FP4_GROUPS[kind]}")
    return Rule(kind, 4, group)


def targeted(modules: Mapping[Rule, list[str]]) -> tuple[Rule, ...]:
    """Each rule with one pattern for its modules, of which a config may list many thousands."""

    def pattern(names: list[str]) -> str:
        plain = {_EXPERT.sub("*", _TEXT_PREFIX.sub("", name)) for name in names}
        either = "|".join(re.escape(name).replace(r"\*", r"\d+") for name in sorted(plain))
        return rf"({either})(\.|$)"

    return tuple(replace(rule, targets=(pattern(names),)) for rule, names in modules.items())


def module_pattern(config: Config, entry: str) -> str:
    """An entry is "re:" and an expression, or a run of a name's parts in which * is anything."""
    entry = _TEXT_PREFIX.sub("", entry)
    if not entry.startswith("re:"):
        return r"(.*\.)?" + ".*".join(map(re.escape, entry.split("*"))) + r"(\.|$)"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error as error:
        raise damaged(config.path, f"has the bad pattern {entry!r}: {error}") from None


def listed_modules(config: Config, *keys: str) -> tuple[str, ...]:
    entries = (entry for key in keys for entry in config.get(key, list[str], []))
    return tuple(module_pattern(config, entry) for entry in entries)

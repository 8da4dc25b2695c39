"""What a config says of its quantised weights."""

import re
from typing import Literal

import msgspec

Format = Literal["fp8", "int8", "awq", "gptq", "gptq_v2", "packed", "mxfp4", "nvfp4"]


class Rule(msgspec.Struct, frozen=True):
    """How some matrices are stored. "packed" is the integer format of compressed-tensors."""

    format: Format
    bits: Literal[4, 8]
    group: int = 0  # the columns that share a scale, or 0 for all of a row
    group_rows: int = 1  # and the rows
    symmetric: bool = True
    static_inputs: bool = False
    act_order: bool = False
    targets: tuple[str, ...] = ()  # patterns of modules' names; without any, it is for all

    def names(self, module: str) -> bool:
        return any(re.match(pattern, module) for pattern in self.targets)


class Scheme(msgspec.Struct, frozen=True):
    """A GGUF has no rules, since each of its tensors has a type."""

    method: str  # as --quantization names it
    rules: tuple[Rule, ...] = ()
    skipped: tuple[str, ...] = ()  # patterns of the modules that stay unquantised
    quantises_head: bool = False
    while_loading: bool = False  # whether the files hold 16-bit weights, for us to round

    def rule_for(self, module: str) -> Rule | None:
        if any(re.match(pattern, module) for pattern in self.skipped):
            return None
        named = (rule for rule in self.rules if rule.names(module))
        general = (rule for rule in self.rules if not rule.targets)
        return next(named, None) or next(general, None)

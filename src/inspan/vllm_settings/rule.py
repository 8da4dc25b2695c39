"""What becomes of a flag of vLLM's that Inspan does not act on."""

import contextlib
import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from inspan.core.flags import flag_name

Arity = Literal["switch", "one", "many"]
_NOTHING = ("", "none", "null", "{}", "[]")


@dataclass(frozen=True)
class Rule:
    """A needless flag has no `fix`. An unsupported one is accepted only with a `neutral` value."""

    name: str
    arity: Arity
    neutral: tuple[str, ...]
    reason: str
    fix: str | None
    short: str

    @property
    def flag(self) -> str:
        return flag_name(self.name)

    def accepts(self, value: object) -> bool:
        return self.fix is None or _spelling(value) in (*self.neutral, *_NOTHING)


class Synonyms(NamedTuple):
    """Values of an honoured flag that pick among vLLM's implementations, where Inspan has one."""

    setting: str
    values: tuple[str, ...]
    meaning: str | None
    reason: str


def needless(flags: str, reason: str) -> list[Rule]:
    return [_rule(entry, reason, None) for entry in flags.split()]


def unsupported(flags: str, reason: str, fix: str = "Leave it out.") -> list[Rule]:
    return [_rule(entry, reason, fix) for entry in flags.split()]


def _rule(entry: str, reason: str, fix: str | None) -> Rule:
    """`a` is a switch, `a=` takes a value and `a=...` several. In `a=x|y`, x and y are neutral.

    In `a,-b=`, `-b` is the short name.
    """
    names, takes_value, values = entry.partition("=")
    name, _, short = names.partition(",")
    arity: Arity = "many" if values == "..." else "one" if takes_value else "switch"
    neutral = {"switch": ["false"], "many": [], "one": values.split("|")}[arity]
    return Rule(name.replace("-", "_"), arity, tuple(filter(None, neutral)), reason, fix, short)


def _spelling(value: object) -> str:
    """The same for a value from Python, from a file and from the command line."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    return text.lower().replace(" ", "")

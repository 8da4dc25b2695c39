"""Sorting what was written for vLLM into what is honoured, needless and unsupported."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from inspan.core.errors import InspanError, bad_setting
from inspan.core.flags import flag_name
from inspan.core.settings import DEFAULT_MAX_IMAGES
from inspan.vllm_settings.needless import NEEDLESS, SYNONYMS
from inspan.vllm_settings.rule import Rule
from inspan.vllm_settings.speculative import with_plain_speculation
from inspan.vllm_settings.unsupported import UNSUPPORTED
from inspan.vllm_settings.variables import HONOURED_VARIABLES, VARIABLES

RULES = {rule.name: rule for rule in (*NEEDLESS, *UNSUPPORTED)}
_VARIABLE_RULES = {rule.name: rule for rule in VARIABLES}
_log = logging.getLogger(__name__)


def honoured_part(given: Mapping[str, Any], rules: Mapping[str, Rule] = RULES) -> dict[str, Any]:
    """Refuses the unsupported settings and variables all at once, or logs each needless one."""
    given = {name: value for name, value in given.items() if value is not None}
    variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
    cases = [
        *((rule.flag, rule, given[name]) for name, rule in rules.items() if name in given),
        *((n, rule, variables[n]) for n, rule in _VARIABLE_RULES.items() if n in variables),
    ]
    if refused := [(label, rule, value) for label, rule, value in cases if not rule.accepts(value)]:
        raise _refusal(refused)
    for label, rule, _ in cases:
        _log.warning("%s is not needed. %s", label, rule.reason)
    if unknown := sorted(variables.keys() - _VARIABLE_RULES.keys() - HONOURED_VARIABLES.keys()):
        _log.warning("Inspan does not read %s.", ", ".join(unknown))

    return _respelled({name: value for name, value in given.items() if name not in rules})


def _respelled(honoured: dict[str, Any]) -> dict[str, Any]:
    """Gives each value that vLLM spells in several ways the spelling that `Settings` takes."""
    for same in SYNONYMS:
        if (value := honoured.get(same.setting)) in same.values:
            _log.warning("%s %s is not needed. %s", flag_name(same.setting), value, same.reason)
            honoured[same.setting] = same.meaning
    if isinstance(limits := honoured.get("limit_mm_per_prompt"), Mapping):
        honoured["limit_mm_per_prompt"] = {  # beside a count are sizes for vLLM's memory trial
            kind: limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, Mapping) else limit
            for kind, limit in limits.items()
        }
    if honoured.get("max_model_len") in (-1, "auto"):
        del honoured["max_model_len"]
    return with_plain_speculation(honoured)


def _refusal(refused: Iterable[tuple[str, Rule, object]]) -> InspanError:
    seen, fixes = [], []
    for label, rule, value in refused:
        # Only a plain word is repeated, since JSON or a URL may hold a secret.
        word = f" {value}" if isinstance(value, str) and value.isidentifier() else ""
        seen.append(f"{label}{word} is not supported. {rule.reason}")
        fixes.append(str(rule.fix))
    return bad_setting("\n".join(seen), " ".join(dict.fromkeys(fixes)))

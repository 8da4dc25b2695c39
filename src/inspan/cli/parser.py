"""A parser that takes flags in all the spellings that vLLM's does, and explains a typo."""

import argparse
import difflib
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from inspan.core.errors import bad_setting

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<keys>[^=\s]+))?(?:=(?P<value>.*))?", re.S)
_PRETTY_DASH = re.compile(r"^[-–—−]*[–—−]-*(?=[a-z])")  # as a web page or an editor leaves `--`
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "off", "0"], False)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise bad_setting(f"{message}.", f"See `{self.prog} --help`.")

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        plain: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        rest = iter(words)
        for word in rest:
            match = _FLAG.fullmatch(_PRETTY_DASH.sub("--", word))
            if word == "--":
                plain += [word, *rest]
            elif not match:
                plain.append(word)
            elif match["keys"]:  # --flag.key value sets one key of a JSON object
                value = next(rest, "") if match["value"] is None else match["value"]
                action = self._option_string_actions[self.flag_named(match["name"])]
                target = objects.setdefault(action.option_strings[0], {})  # in any spelling
                _set_key(target, match["keys"].split("."), value)
            else:
                plain.append(self._plain(match["name"], match["value"]))
        joined = [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
        return self.parse_args([*joined, *plain])

    def flag_named(self, typed: str) -> str:
        """Underscores count as dashes, and last words may be left off if no other flag fits."""
        name, flags = typed.replace("_", "-"), list(self._option_string_actions)
        longer = [flag for flag in flags if flag.startswith(f"{name}-")]
        if name in flags or len(longer) == 1:
            return name if name in flags else longer[0]
        bare = {flag.lstrip("-"): flag for flag in flags}
        nearest = difflib.get_close_matches(name.lstrip("-").lower(), bare, n=1, cutoff=0.7)
        fix = f"Did you mean {bare[nearest[0]]}?" if nearest else f"See `{self.prog} --help`."
        raise bad_setting(f"There is no flag {typed}.", fix)

    def takes_several(self, flag: str) -> bool:
        return self._option_string_actions[flag].nargs in ("+", "*")

    def _plain(self, name: str, value: str | None) -> str:
        if name[:2] in self._option_string_actions and name[2:].isdigit():  # as in -O3
            name, value = name[:2], name[2:]
        flag = self.flag_named(name)
        action = self._option_string_actions[flag]
        if value is None:
            return flag
        if not isinstance(action, argparse.BooleanOptionalAction):
            return f"{flag}={value}"
        truth = _TRUTHS.get(value.strip().lower())
        if truth is None:
            self.error(f"{flag} is a switch, so it is true or false, not {value!r}")
        on, off = action.option_strings[:2]
        return on if truth == (flag != off) else off


def _set_key(target: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    try:
        target[keys[-1]] = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        target[keys[-1]] = text

"""The names of GPU instruction sets, and which code runs on which card."""

import re
from collections.abc import Iterable

_GENERIC = {
    "gfx9-generic": r"gfx90[02469c]",
    "gfx9-4-generic": r"gfx94[0-2]|gfx950",
    "gfx10-1-generic": r"gfx101.",
    "gfx10-3-generic": r"gfx103.",
    "gfx11-generic": r"gfx11[05].",
    "gfx12-generic": r"gfx120.",
    "amdgcnspirv": r"gfx.*",  # compiled for the card when it is loaded
}
# Within each of these, code for one card commonly runs on another.
_SIBLINGS = (r"gfx90[029c]", r"gfx94[0-2]", r"gfx101.", r"gfx103.", r"gfx11[05].", r"gfx120.")
_TARGETS_OF_CARDS = {
    r"mi(?:50|60)\b|radeon ?vii": "gfx906",
    r"mi100": "gfx908",
    r"mi2[015]0": "gfx90a",
    r"mi3(?:00|08|25)": "gfx942",
    r"mi35[05]": "gfx950",
    r"rx ?5[5-7]00": "gfx1010",
    r"rx ?6[4-9][05]0|w6[68]00|v620": "gfx1030",
    r"rx ?7[6-9][05]0|w7[5-9]00|radeon ?7[68]0m": "gfx1100",
    r"radeon ?80[56]0s|strix ?halo|ai ?max": "gfx1151",
    r"rx ?90[67]0|r9700": "gfx1201",
}
CARD_NAMES = "|".join(_TARGETS_OF_CARDS).replace(" ?", "").replace(r"\b", r"\D")


def gfx_of_kfd(version: int) -> str:
    """The kernel writes gfx90a as 90010."""
    return _gfx(version // 10000, version // 100 % 100, version % 100)


def gfx_of_override(value: str) -> str | None:
    """HSA_OVERRIDE_GFX_VERSION writes gfx90a as 9.0.10."""
    numbers = re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", value.strip())
    return _gfx(*map(int, numbers.groups())) if numbers else None


def gfx_like_card(name: str) -> str | None:
    """The target of the card with this trade name, or one of its siblings."""
    return next((gfx for card, gfx in _TARGETS_OF_CARDS.items() if re.search(card, name)), None)


def are_siblings(one: str, other: str) -> bool:
    return one == other or any(re.fullmatch(s, one) and re.fullmatch(s, other) for s in _SIBLINGS)


def is_integrated(target: str) -> bool:
    return is_minor(target) or target == "gfx1151"


def is_minor(target: str | None) -> bool:
    """The small GPU in a processor, which is there for the screen."""
    return bool(re.fullmatch(r"gfx(90[29c]|103[3567]|1103|115[023])", target or ""))


def runs_on(built_for: Iterable[str], card: str) -> bool:
    return any(_runs_on(target, card) for target in built_for)


def _runs_on(target: str, card: str) -> bool:
    code, chip = re.fullmatch(r"(sm|compute)_(\d+)", target), re.fullmatch(r"sm_(\d+)", card)
    if code and chip:
        # PTX is compiled for any later card. Machine code stays within its major version.
        built, have = int(code[2]), int(chip[1])
        return built <= have and (code[1] == "compute" or built // 10 == have // 10)
    return bool(re.fullmatch(_GENERIC.get(target, re.escape(target)), card))


def _gfx(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"

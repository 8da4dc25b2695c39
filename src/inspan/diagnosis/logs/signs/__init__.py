"""The rules that tie what a log says to a cause. They are data: see README.md beside this file."""

import string
from importlib import resources
from typing import Literal

import msgspec

from inspan.core.errors import Cause

Confidence = Literal["certain", "likely", "possible"]
# Where two signs match at the same place, the earlier one wins.
_FILES = "context cards packages links network models kernels errors wording"
# These say that something ended, and a library's message nearby may say why.
OUTCOMES = {Cause.WORKER_DIED, Cause.WORKER_STALLED, Cause.ENGINE_DIED, Cause.INTERNAL_ERROR}
_NO_FAULTS = {Cause.NOT_READY, Cause.SHUT_DOWN}


class Sign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cause: Cause
    seen: str
    says: str
    given: tuple[str, ...] = ()
    unless: str = ""
    confidence: Confidence = "certain"
    survivable: bool = False
    in_warnings: bool = True
    fix: str | None = None


class ErrorSign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: str = ""
    message: str = ""
    about: str = ""
    phase: str = ""
    package: str = ""
    within: str = ""
    unless: str = ""


class Inference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cause: Cause
    seen: str
    error: ErrorSign
    confidence: Confidence
    fix: str | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    terms: dict[str, str] = {}
    signs: list[Sign] = []
    errors: list[Inference] = []


def pattern(fact: str) -> str:
    """One expression that matches any line of the fact, with its terms filled in."""
    return string.Template("(?:" + "|".join(fact.splitlines()) + ")").substitute(TERMS)


OWN_SIGNS = tuple(
    Sign(
        cause,
        "Inspan named the cause.",
        rf"\[{cause.value}\]",
        confidence="likely" if cause in OUTCOMES else "certain",
    )
    for cause in Cause
    if cause not in _NO_FAULTS
)
SIGNS = list(OWN_SIGNS)
INFERENCES: list[Inference] = []
TERMS: dict[str, str] = {}
for _name in _FILES.split():
    _text = resources.files(__name__).joinpath(f"{_name}.yaml").read_bytes()
    _file = msgspec.yaml.decode(_text, type=_File)
    for _term, _fact in _file.terms.items():
        TERMS[_term] = pattern(_fact)
    SIGNS += _file.signs
    INFERENCES += _file.errors

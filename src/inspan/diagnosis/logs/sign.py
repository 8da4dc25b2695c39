"""A rule that ties what a log says to a cause."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum

from inspan.core.errors import Cause
from inspan.diagnosis.logs.scan import Hit, Log


@dataclass(frozen=True)
class AnyOf:
    facts: tuple["Fact", ...]


# A pattern, or a function of the whole log. It holds if it gives any lines.
Fact = str | AnyOf | Callable[[Log], Sequence[Hit]]


class Confidence(IntEnum):
    CERTAIN = 0  # the message has this one meaning
    LIKELY = 1  # it can also follow from another fault
    POSSIBLE = 2


@dataclass(frozen=True)
class Sign:
    cause: Cause
    seen: str
    fact: Fact
    _: KW_ONLY
    given: tuple[Fact, ...] = ()  # all of these hold too
    unless: tuple[Fact, ...] = ()
    confidence: Confidence = Confidence.CERTAIN
    survivable: bool = False  # servers that go on to work say this too
    in_warnings: bool = True  # False where a warning is only about an optional part
    fix: str | None = None  # in place of the catalogue's


def either(*patterns: str) -> str:
    return "(?:" + "|".join(patterns) + ")"


def evidence(log: Log, fact: Fact) -> Sequence[Hit]:
    if isinstance(fact, AnyOf):
        return [hit for part in fact.facts for hit in evidence(log, part)]
    return log.hits(fact) if isinstance(fact, str) else fact(log)


def patterns_in(facts: Iterable[Fact]) -> Iterator[str]:
    """A function's patterns are listed by its module."""
    for fact in facts:
        if isinstance(fact, AnyOf):
            yield from patterns_in(fact.facts)
        elif isinstance(fact, str):
            yield fact

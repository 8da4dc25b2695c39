"""From a log to its causes, the first fault first."""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import msgspec

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.diagnosis.catalogue.entry import Program
from inspan.diagnosis.finding import Finding, Quote
from inspan.diagnosis.logs import course, facts, setup
from inspan.diagnosis.logs.passages import passages
from inspan.diagnosis.logs.scan import Hit, Log
from inspan.diagnosis.logs.signs import OWN_SIGNS, SIGNS, Confidence, Sign, pattern

_PROGRAMS = {
    Program.INSPAN: r"inspan: \[|inspan serve|ready in [\d.]+ s at|/inspan/",
    Program.SGLANG: r"server_args=serverargs|sglang[/.](?:srt|launch)|mem-fraction-static",
    Program.VLLM: r"vllm[/.]|vllm (?:serve|api|is|version)|enginecore|apiserver pid|vllmworker",
}
_TROUBLE = pattern("$died|$crashed|$timed_out")
_CERTAIN, _LIKELY, _POSSIBLE = range(3)
_CONFIDENCES = get_args(Confidence)
_FIX = "Fix: "


class Explanation(msgspec.Struct, frozen=True):
    """With no findings, `verdict` says whether the log shows a working server."""

    verdict: Literal["fault", "healthy", "unknown"]
    program: Program | None
    findings: list[Finding]
    evidence: list[Quote]  # for the verdict, when there are no findings


def explain(pieces: Iterator[str], program: Program | None = None) -> Explanation:
    log = Log(_patterns(), passages(pieces))
    program = program or next((p for p, marks in _PROGRAMS.items() if log.hits(marks)), None)
    if findings := _findings(log, program):
        return Explanation("fault", program, findings, [])
    trouble = [hit for hit in log.hits(_TROUBLE) if not course.was_survived(log, hit)]
    trouble = [hit for hit in trouble if not course.is_in_shutdown(log, hit)]
    trouble += [hit for hit in course.stalled(log) if hit not in log.hits(course.SAID_TO_HANG)]
    if trouble or not course.working(log):
        return Explanation("unknown", program, [], _quotes(trouble)[:1])
    return Explanation("healthy", program, [], _quotes(course.working(log)[-1:]))


def _findings(log: Log, program: Program | None) -> list[Finding]:
    """One for each cause. A surer sign comes first, and among equals the earlier one."""
    matches = []
    for order, sign in enumerate(SIGNS):
        if hits := _match(log, sign):
            matches.append(((_confidence(log, sign, hits[0]), hits[0].position, order), sign, hits))
    matches.sort(key=lambda match: match[0])

    findings: dict[Cause, Finding] = {}
    explained: set[int] = set()
    for (confidence, position, _), sign, hits in matches:
        # Beside a better finding, a guess is noise, and so is what may have followed from it.
        comes_later = any(earlier < position for earlier in explained)
        noise = _LIKELY if comes_later else _POSSIBLE
        is_noise = findings and confidence >= noise
        if sign.cause not in findings and position not in explained and not is_noise:
            findings[sign.cause] = Finding(
                sign.cause,
                sign.seen,
                _fix(sign, hits[0], program),
                _CONFIDENCES[confidence],
                tuple(_quotes(hits)),
            )
        explained.add(position)
    return list(findings.values())


def _match(log: Log, sign: Sign) -> list[Hit]:
    """The line that shows the sign, then those that back it up."""
    hits = [hit for hit in facts.evidence(log, sign.says) if sign.in_warnings or not hit.is_warning]
    hits = [hit for hit in hits if not _came_to_nothing(log, sign, hit)]
    if not hits or facts.evidence(log, sign.unless):
        return []
    first = min(hits, key=lambda hit: hit.is_warning and not sign.given)
    support: list[Hit] = []
    for fact in sign.given:
        if not (found := facts.evidence(log, fact)):
            return []
        support += found[: 2 if facts.is_reasoned(fact) else 1]
    return [first, *support]


def _came_to_nothing(log: Log, sign: Sign, hit: Hit) -> bool:
    if sign.confidence == "possible" and course.is_in_shutdown(log, hit):
        return True
    is_remark = hit.is_warning and not sign.given
    return (sign.survivable or is_remark) and course.was_survived(log, hit)


def _confidence(log: Log, sign: Sign, hit: Hit) -> int:
    """An error outranks a warning, unless the warning is what explains that error."""
    stated = _CONFIDENCES.index(sign.confidence)
    if sign.survivable and course.was_passed(log, hit):
        return _POSSIBLE
    if hit.is_warning and not sign.given:
        return max(stated, _LIKELY)
    return stated


def _fix(sign: Sign, hit: Hit, program: Program | None) -> str:
    if sign in OWN_SIGNS and _FIX in hit.next_text and _FIX not in hit.text:
        return hit.next_text.partition(_FIX)[2]
    return sign.fix or CATALOGUE[sign.cause].fix_for(program)


def _quotes(hits: Sequence[Hit]) -> list[Quote]:
    return sorted({hit.line: Quote(hit.line, hit.text) for hit in reversed(hits)}.values())


@functools.cache
def _patterns() -> tuple[str, ...]:
    stated = [fact for sign in SIGNS for fact in (sign.says, *sign.given, sign.unless)]
    others = [*course.PATTERNS, *setup.PATTERNS, *_PROGRAMS.values(), _TROUBLE]
    return tuple(dict.fromkeys([*filter(None, map(facts.expression, stated)), *others]))

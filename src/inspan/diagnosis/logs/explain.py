"""From a log to its causes, the first fault first."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import msgspec

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.diagnosis.catalogue.entry import Program
from inspan.diagnosis.finding import Finding, Quote
from inspan.diagnosis.logs import course, facts, first_error, setup
from inspan.diagnosis.logs.first_error import FirstError
from inspan.diagnosis.logs.passages import passages, squeeze
from inspan.diagnosis.logs.scan import Hit, Log, matches
from inspan.diagnosis.logs.signs import (
    INFERENCES,
    OUTCOMES,
    OWN_SIGNS,
    SIGNS,
    Confidence,
    Sign,
    pattern,
)
from inspan.diagnosis.logs.tracebacks import Raised, Tracebacks

_PROGRAMS = {
    Program.INSPAN: r"inspan: \[|inspan serve|ready in [\d.]+ s at|/inspan/",
    Program.SGLANG: r"server_args=serverargs|sglang[/.](?:srt|launch)|mem-fraction-static",
    Program.VLLM: r"vllm[/.]|vllm (?:serve|api|is|version)|enginecore|apiserver pid|vllmworker",
}
_TROUBLE = pattern("$died|$crashed|$timed_out")
_CERTAIN, _LIKELY, _POSSIBLE = range(3)
_CONFIDENCES = get_args(Confidence)
_FIX = "Fix: "
_ON_A_LINK = r"[nr]ccl|gloo|dist(?:backend|network|store)error"
_ASK_NCCL = (
    "Run again with NCCL_DEBUG=INFO and give every node's log, or run `inspan doctor` there."
)


class Explanation(msgspec.Struct, frozen=True):
    """With no findings, `verdict` says whether the log shows a working server."""

    verdict: Literal["fault", "healthy", "unknown"]
    program: Program | None
    findings: list[Finding]
    evidence: list[Quote]  # for the verdict, when there are no findings
    error: FirstError | None = None
    advice: str | None = None  # when the cause is unknown


def explain(pieces: Iterator[str], program: Program | None = None) -> Explanation:
    tracebacks = Tracebacks()
    log = Log(_patterns(), tracebacks.watch(passages(pieces)))
    program = program or next((p for p, marks in _PROGRAMS.items() if log.hits(marks)), None)
    raised = first_error.first_raised(log, tracebacks.raised())
    error = first_error.describe(log, raised) if raised else None
    findings = _findings(log, program, {each.hit.line for each in first_error.chain(raised)})
    if raised and error and not any(f.confidence != "possible" for f in findings):
        findings = _inferred(raised, error, program, findings) or findings
    if error and not error.is_follow_on:
        findings = [finding for finding in findings if not _is_aftermath(finding, error)]
    if findings:
        return Explanation("fault", program, findings, [], error)
    trouble = [hit for hit in log.hits(_TROUBLE) if not course.was_survived(log, hit)]
    trouble = [hit for hit in trouble if not course.is_in_shutdown(log, hit)]
    trouble += [hit for hit in course.stalled(log) if hit not in log.hits(course.SAID_TO_HANG)]
    if raised or trouble or not course.working(log):
        evidence = _quotes([raised.hit] if raised else trouble)[:1]
        return Explanation("unknown", program, [], evidence, error, _advice(log, error, trouble))
    return Explanation("healthy", program, [], _quotes(course.working(log)[-1:]))


def _inferred(
    root: Raised, error: FirstError, program: Program | None, guesses: list[Finding]
) -> list[Finding]:
    """The cause that the error's kind and place point to. Inspan names its own causes."""
    if error.is_follow_on or program is Program.INSPAN:
        return []
    for raised, rule in itertools.product(first_error.chain(root), INFERENCES):
        if first_error.fits(rule.error, raised, error.phase):
            if rule.cause in OUTCOMES and any(guess.cause not in OUTCOMES for guess in guesses):
                return []  # a guess at why says more
            fix = rule.fix or CATALOGUE[rule.cause].fix_for(program)
            quotes = tuple(_quotes([raised.hit]))
            return [Finding(rule.cause, rule.seen, fix, rule.confidence, quotes)]
    return []


def _is_aftermath(finding: Finding, error: FirstError) -> bool:
    """That a worker then died or stalled does not explain the error."""
    is_guess = finding.cause in OUTCOMES and finding.confidence == "possible"
    return is_guess and finding.evidence[0].line > error.line


def _advice(log: Log, error: FirstError | None, trouble: Sequence[Hit]) -> str:
    if error and error.is_follow_on:
        return (
            "This only reports that another process failed. Give the log above it, of every rank."
        )
    if error and matches(_ON_A_LINK, squeeze(f"{error.kind}: {error.message}")):
        return _ASK_NCCL
    if error:
        owner = f"{error.package}'s" if error.package else "the program's"
        return f"Search {owner} issues for the message, and try its latest release."
    if course.stalled(log):
        return _ASK_NCCL
    if trouble:
        return "The exception itself is not in this log. Give the lines that follow, of every rank."
    return "Give the whole log, of every node, or run `inspan doctor` there."


def _findings(log: Log, program: Program | None, error_lines: set[int]) -> list[Finding]:
    """One for each cause. A surer sign comes first, and among equals the earlier one."""
    matched = []
    for order, sign in enumerate(SIGNS):
        if hits := _match(log, sign, error_lines):
            matched.append(((_confidence(log, sign, hits[0]), hits[0].position, order), sign, hits))
    matched.sort(key=lambda match: match[0])

    findings: dict[Cause, Finding] = {}
    explained: set[int] = set()
    for (confidence, position, _), sign, hits in matched:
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


def _match(log: Log, sign: Sign, error_lines: set[int]) -> list[Hit]:
    """The line that shows the sign, then those that back it up."""
    # A wrapper may log its child's traceback at any level.
    hits = [
        dataclasses.replace(hit, is_warning=False) if hit.line in error_lines else hit
        for hit in facts.evidence(log, sign.says)
    ]
    hits = [hit for hit in hits if sign.in_warnings or not hit.is_warning]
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
    others = [
        *course.PATTERNS,
        *setup.PATTERNS,
        *first_error.PATTERNS,
        *_PROGRAMS.values(),
        _TROUBLE,
    ]
    return tuple(dict.fromkeys([*filter(None, map(facts.expression, stated)), *others]))

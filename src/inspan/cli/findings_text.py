"""Findings as `doctor` and `explain` print them."""

import json
import shutil
import textwrap

import msgspec

from inspan.cli.terminal import one_line
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.diagnosis.finding import Finding, Quote

_WIDEST = 100


def describe(finding: Finding, with_mechanism: bool = True) -> str:
    where = f"{finding.host}: " if finding.host else ""
    how_sure = f" ({finding.confidence})" if finding.confidence else ""
    lines = [wrapped(f"[{finding.cause.value}] {where}{finding.seen}{how_sure}")]
    lines += map(quoted, finding.evidence)
    if with_mechanism:
        lines.append(wrapped(f"Why: {CATALOGUE[finding.cause].mechanism}"))
    lines.append(wrapped(f"Fix: {finding.fix}"))
    return "\n".join(lines)


def quoted(quote: Quote) -> str:
    return f"  line {quote.line}: {one_line(quote.text, limit=500)}"


def as_json(value: object) -> str:
    """In ASCII, so that no character from a log can command the terminal."""
    return json.dumps(msgspec.to_builtins(value), indent=2)


def wrapped(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    return textwrap.fill(
        one_line(text, limit=2000),
        width,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )

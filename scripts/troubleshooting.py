"""Write docs/troubleshooting.md from the catalogue of causes."""

import textwrap
from pathlib import Path

from inspan.diagnosis.catalogue import SECTIONS
from inspan.diagnosis.catalogue.entry import Entry

PAGE = Path(__file__).parents[1] / "docs" / "troubleshooting.md"
_OPENING = """\
<!-- Made by scripts/troubleshooting.py from src/inspan/diagnosis/catalogue. Edit those. -->

# Troubleshooting

Each fault has a cause id in brackets, such as `[port-in-use]`. This page lists them all.
[diagnosis.md](diagnosis.md) describes the two commands that find them:

```sh
inspan doctor            # examine this machine
inspan explain vllm.log  # find the cause in a log
```
"""


def page() -> str:
    parts = [_OPENING.rstrip()]
    for title, entries in SECTIONS.items():
        parts.append(f"## {title}")
        parts += map(_section, entries)
    return "\n\n".join(parts) + "\n"


def _section(entry: Entry) -> str:
    programs: dict[str, list[str]] = {}
    for program, fix in entry.for_program.items():
        programs.setdefault(fix, []).append(program.value)
    sources = [
        f"[{source.split('/')[1]} {source.split('/')[3]}]({link})"
        for source, link in zip(entry.sources, entry.links, strict=True)
    ]
    items = [
        f"**Fix:** {entry.fix}",
        *(f"**{' and '.join(names)}:** {fix}" for fix, names in programs.items()),
        f"**How sure:** {entry.basis.value}" + (f" See {', '.join(sources)}." if sources else ""),
    ]
    bullets = "\n".join(_wrapped(f"- {item}", indent="  ") for item in items)
    return f"### {entry.cause.value}\n\n{_wrapped(entry.mechanism)}\n\n{bullets}"


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


if __name__ == "__main__":
    PAGE.write_text(page())

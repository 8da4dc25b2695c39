"""The cause behind an error that a library raised."""

from inspan.diagnosis.catalogue.entry import Program
from inspan.diagnosis.finding import Finding


def recognise(message: str) -> Finding | None:
    from inspan.diagnosis.logs.explain import explain  # a healthy start needs none of it

    findings = explain(iter([message]), Program.INSPAN).findings
    return next((finding for finding in findings if finding.confidence != "possible"), None)


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0]

"""What the checks have to say."""

import msgspec

from inspan.core.errors import Cause
from inspan.diagnosis.finding import Finding


class Notes(msgspec.Struct):
    findings: list[Finding] = []
    advice: list[Finding] = []  # what can cause a fault, but often does not
    unchecked: list[str] = []

    def add(self, cause: Cause, seen: str, fix: str | None = None, *, is_fault: bool) -> None:
        kept = self.findings if is_fault else self.advice
        if (finding := Finding.of(cause, seen, fix)) not in kept:
            kept.append(finding)

    def fault(self, cause: Cause, seen: str, fix: str | None = None) -> None:
        self.add(cause, seen, fix, is_fault=True)

    def advise(self, cause: Cause, seen: str, fix: str | None = None) -> None:
        self.add(cause, seen, fix, is_fault=False)


def size(amount: int) -> str:
    return f"{amount / 2**30:.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:.4g} MiB"

"""What the catalogue holds for one cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from inspan.core.errors import Cause


class Program(str, Enum):
    INSPAN = "Inspan"
    VLLM = "vLLM"
    SGLANG = "SGLang"


class Basis(str, Enum):
    """How sure the mechanism and the fix are."""

    OWN_CHECK = "Inspan checks this itself."
    CONFIRMED = "Confirmed by the software's maintainers."
    REPORTED = "Users report that the fix works."
    GENERAL = "General knowledge of how the software works."


@dataclass(frozen=True)
class Entry:
    cause: Cause
    mechanism: str
    fix: str
    basis: Basis
    sources: tuple[str, ...] = ()  # threads on GitHub, as owner/repository/issues/number
    for_program: Mapping[Program, str] = field(default_factory=dict)  # follows `fix`

    @property
    def links(self) -> list[str]:
        return [f"https://github.com/{source}" for source in self.sources]

    def fix_for(self, program: Program | None) -> str:
        own = self.for_program.get(program) if program else None
        return f"{self.fix} {own}" if own else self.fix

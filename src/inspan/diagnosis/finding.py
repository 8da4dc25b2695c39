"""A cause that was found, in a log or on a machine."""

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.diagnosis.catalogue.entry import Program


class Quote(msgspec.Struct, frozen=True, order=True):
    line: int
    text: str


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    cause: Cause
    seen: str
    fix: str
    confidence: str | None = None  # for a log: certain, likely or possible
    evidence: tuple[Quote, ...] = ()
    host: str | None = None  # in a cluster

    @classmethod
    def of(cls, cause: Cause, seen: str, fix: str | None = None) -> "Finding":
        """The fix is the catalogue's unless a closer one is given."""
        return cls(cause, seen, fix or CATALOGUE[cause].fix_for(Program.INSPAN))

    def error(self) -> InspanError:
        return InspanError(self.cause, self.seen, self.fix)

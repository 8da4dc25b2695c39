"""Inspan's own messages, which name their cause."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs.sign import Confidence, Sign

# These say that something ended, and a library's message nearby may say why.
_OUTCOMES = {Cause.WORKER_DIED, Cause.WORKER_STALLED, Cause.ENGINE_DIED, Cause.INTERNAL_ERROR}
_NO_FAULTS = {Cause.NOT_READY, Cause.SHUT_DOWN}

SIGNS = tuple(
    Sign(
        cause,
        "Inspan named the cause.",
        rf"\[{cause.value}\]",
        confidence=Confidence.LIKELY if cause in _OUTCOMES else Confidence.CERTAIN,
    )
    for cause in Cause
    if cause not in _NO_FAULTS
)

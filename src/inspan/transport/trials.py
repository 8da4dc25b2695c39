"""What the engine and its probe processes say to each other. No torch here."""

import msgspec

from inspan.core.errors import Fault
from inspan.core.ranks import DeviceFacts, LinkRoute, Placement

DECODE_BYTES = 8 << 10  # one token of an 8B model
TIMED_BYTES = (DECODE_BYTES, 128 << 10, 2 << 20, 8 << 20)


class TakeDevice(msgspec.Struct, frozen=True, tag=True):
    placement: Placement


class DeviceTaken(msgspec.Struct, frozen=True, tag=True):
    facts: DeviceFacts
    fault: Fault | None  # from running a tensor on the rank's device


class Trial(msgspec.Struct, frozen=True, tag=True):
    route: LinkRoute
    in_graphs: bool


class Doing(msgspec.Struct, frozen=True, tag=True):
    """Starts a new deadline."""

    what: str


class TrialResult(msgspec.Struct, frozen=True, tag=True):
    seconds: dict[int, float]  # for a message of each of TIMED_BYTES
    first_wrong: str | None


FromProbe = DeviceTaken | Doing | TrialResult | Fault

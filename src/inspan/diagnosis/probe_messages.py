"""What `doctor` and the ladder ask of the probe process, and what that answers."""

from typing import Literal

import msgspec

from inspan.core.errors import Fault
from inspan.core.protocol.ranks import DeviceFacts, Group, LinkRoute, Placement

PROBE_MODULE = "inspan.worker.probe"
DECODE_BYTES = 8 << 10  # one token of an 8B model
TIMED_BYTES = (DECODE_BYTES, 128 << 10, 2 << 20, 8 << 20)


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Answered with TorchFacts."""


class Gpu(msgspec.Struct, frozen=True):
    name: str
    target: str  # as the runtime reports it
    memory: int
    is_integrated: bool = False


class TorchFacts(msgspec.Struct, frozen=True, tag=True):
    versions: dict[str, str]
    vendor: str | None  # of the GPUs that it was built for
    gpus: tuple[Gpu, ...] = ()
    complaint: str = ""  # why it has no GPUs
    loaded: tuple[str, ...] = ()  # shared libraries


class Probe(msgspec.Struct, frozen=True, tag=True):
    name: Literal["tensor", "matrix product", "Triton kernel", "peer copy"]
    gpus: tuple[int, ...]  # none for the CPU; a copy's source, then its destination

    def __str__(self) -> str:
        if len(self.gpus) == 2:
            return f"{self.name} from GPU {self.gpus[0]} to {self.gpus[1]}"
        return f"{self.name} on {f'GPU {self.gpus[0]}' if self.gpus else 'the CPU'}"


class Outcome(msgspec.Struct, frozen=True, tag=True):
    result: Literal["passed", "failed", "skipped"]
    detail: str = ""


class TakeDevice(msgspec.Struct, frozen=True, tag=True):
    placement: Placement


class DeviceTaken(msgspec.Struct, frozen=True, tag=True):
    facts: DeviceFacts
    fault: Fault | None  # from running a tensor on the rank's device


class Trial(msgspec.Struct, frozen=True, tag=True):
    """Sent to the ranks of `group` alone."""

    group: Group
    route: LinkRoute
    in_graphs: bool


class Doing(msgspec.Struct, frozen=True, tag=True):
    """Starts a new deadline."""

    what: str


class TrialResult(msgspec.Struct, frozen=True, tag=True):
    seconds: dict[int, float]  # for a message of each of TIMED_BYTES
    first_wrong: str | None


FromProbe = DeviceTaken | Doing | TrialResult | Fault

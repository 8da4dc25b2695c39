"""What `doctor` asks of a process that has torch, and what that answers."""

from typing import Literal

import msgspec

PROBE_MODULE = "inspan.worker.probe"


class Describe(msgspec.Struct, frozen=True, tag=True):
    """Answered with TorchFacts."""


class Gpu(msgspec.Struct, frozen=True):
    name: str
    target: str  # as the runtime reports it
    memory: int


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

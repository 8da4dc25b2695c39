"""Every message that the three processes exchange, by direction."""

import msgspec

from inspan.core.errors import Fault
from inspan.core.request import Output, Request
from inspan.core.settings import Dtype, Settings
from inspan.core.spec import ModelSpec
from inspan.core.step import StepPlan, StepResult


class Load(msgspec.Struct, frozen=True, tag=True):
    settings: Settings
    folder: str
    spec: ModelSpec


class Progress(msgspec.Struct, frozen=True, tag=True):
    phase: str
    done: int
    total: int


class Notice(msgspec.Struct, frozen=True, tag=True):
    """A line for the user about a choice that was made for them."""

    text: str


class Capacity(msgspec.Struct, frozen=True):
    """The limits that the settings came to on the actual device."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    pages: int


class WorkerInfo(msgspec.Struct, frozen=True):
    rank: int
    host: str
    pid: int
    device: str
    device_name: str
    dtype: Dtype
    kernels: str
    graphs: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    capacity: Capacity
    workers: list[WorkerInfo]


class Submit(msgspec.Struct, frozen=True, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, frozen=True, tag=True):
    request_ids: list[int]


class Occupancy(msgspec.Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    preemptions: int = 0


class Report(msgspec.Struct, frozen=True, tag=True):
    """Sent when a step ends (`stepped`), and when the occupancy changes without one."""

    outputs: list[Output]
    occupancy: Occupancy
    stepped: bool


FrontToEngine = Load | Submit | Abort
EngineToFront = Progress | Notice | Ready | Report | Fault
EngineToWorker = Load | StepPlan
WorkerToEngine = Progress | Notice | Ready | StepResult | Fault

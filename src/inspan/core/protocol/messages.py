"""Every message that the three processes exchange, by direction."""

from typing import Literal

import msgspec

from inspan.core.errors import Fault
from inspan.core.ipc.heartbeat import Phase, Pulse
from inspan.core.ipc.rendezvous import Put
from inspan.core.model.lora import LoraSpec
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import NO_DRAFTS, DraftCosts, Speculation
from inspan.core.protocol.cuts import Cuts, Measure, Measured
from inspan.core.protocol.keeping import KeeperAddress, Kept, Park, Resume, Settled
from inspan.core.protocol.offload import Offloaded
from inspan.core.protocol.pools import Capacity, Costs, StepLimits
from inspan.core.protocol.ranks import (
    DeviceFacts,
    Group,
    Placement,
    RouteAdvice,
    Routes,
    TransportName,
)
from inspan.core.protocol.request import Output, Request
from inspan.core.protocol.step import Masks, StepPlan, StepResult
from inspan.core.protocol.tiers import Tiers, TierUse, Transfer, Transferred
from inspan.core.settings import Dtype, Settings


class Start(msgspec.Struct, frozen=True, tag=True):
    """Starts the workers: before the model is found, and again after each Incident."""

    settings: Settings
    replica: int
    life: int = 0  # counts the replica's starts
    has_worked: bool = False
    advice: RouteAdvice = RouteAdvice()
    keepers: list[KeeperAddress] = []  # for each rank, or none
    follows: "Ready | None" = None  # for a spare: the engine whose memory it maps
    tiers: Tiers | None = None  # of the replica's last life
    distrusts_from: int = 0  # as in Resume
    cuts: Cuts = Cuts()  # of the life before, since other cuts would round differently
    is_tight: bool = False  # as in Load


class Model(msgspec.Struct, frozen=True, tag=True):
    folder: str
    spec: ModelSpec
    tokenizer_folder: str = ""  # for the engine's grammars
    stamps: dict[str, str] = {}  # of its files, as the server first found them
    speculation: Speculation = Speculation()
    lora: LoraSpec | None = None
    company: int = 1  # how many models share the host's memory and the disk


class Load(msgspec.Struct, frozen=True, tag=True):
    settings: Settings
    model: Model
    placement: Placement
    routes: Routes
    is_restart: bool = False
    keeper: KeeperAddress | None = None
    inherited: Kept | None = None  # by a spare
    is_tight: bool = False  # a start found too little room with all the weights on the card


class Progress(msgspec.Struct, frozen=True, tag=True):
    phase: str
    done: int
    total: int


class Notice(msgspec.Struct, frozen=True, tag=True):
    """A line for the user about a choice that was made for them."""

    text: str


class Opened(msgspec.Struct, frozen=True, tag=True):
    """A rank's device. The engine answers with StepLimits, and the rank's Costs with a Capacity.

    One of several ranks sends it twice, and first gets Cuts.
    """

    dtype: Dtype
    kind: Literal["cpu", "integrated", "discrete"]
    total_bytes: int
    can_capture: bool
    pages_experts: bool = False  # from host memory
    name: str = ""  # equal for devices that are equally fast
    free_bytes: int = 0
    sharers: int = 1  # ranks on the device
    could_offload: bool = False  # it keeps all its weights, and would not if `Load.is_tight`


class WorkerInfo(msgspec.Struct, frozen=True):
    rank: int
    host: str
    pid: int
    device: str
    device_name: str
    dtype: Dtype
    kernels: str
    graphs: int
    offloaded: Offloaded | None = None
    weight_bytes: int = 0


class Loaded(msgspec.Struct, frozen=True, tag=True):
    worker: WorkerInfo
    draft_costs: DraftCosts
    kept: Kept | None = None


class RouteResult(msgspec.Struct, frozen=True):
    """How one way to join a group fared in its test."""

    name: str
    is_chosen: bool
    decode_seconds: float | None  # for a decode-sized message, if it passed
    fault: Fault | None
    groups: tuple[Group, ...]  # all that share this result


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The engine holds no request. `life` counts its restarts."""

    capacity: Capacity
    workers: list[WorkerInfo]
    life: int
    results: list[RouteResult] = []
    routes: Routes = {}
    draft_costs: DraftCosts = NO_DRAFTS
    kept: list[Kept] = []  # for each rank, or none
    spare_bytes: int = 0  # that each device has left for a spare, if there is to be one
    cuts: Cuts = Cuts()

    @property
    def transport(self) -> TransportName:
        """Of the first group."""
        return next((route.transport for route in self.routes.values()), "none")


class Standby(msgspec.Struct, frozen=True, tag=True):
    """From a spare, or after Park. Its workers write nothing until the front sends Resume."""

    workers: list[WorkerInfo]


class Submit(msgspec.Struct, frozen=True, tag=True):
    """Dropped if meant for an earlier life, since the front then sends the requests again."""

    requests: list[Request]
    life: int = 0


class Abort(msgspec.Struct, frozen=True, tag=True):
    request_ids: list[int]


class Occupancy(msgspec.Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    used: tuple[int, ...] = ()  # of each pool


class Report(msgspec.Struct, frozen=True, tag=True):
    """Sent when a step ends (`stepped`), and when the occupancy changes without one."""

    outputs: list[Output]
    occupancy: Occupancy
    stepped: bool
    started: list[int] = []  # the requests that have just left the queue
    step_tokens: list[int] = []  # the size of each step that has just been sent
    drafts: list[tuple[int, int]] = []  # for each row that checked some: how many, and kept
    expert_lookups: tuple[int, int] | None = None  # hits and misses, if some are in host memory
    tiers: TierUse | None = None  # if that has changed


class Incident(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """A replica broke down and has dropped its requests. No rank means that none is to blame."""

    cause: str
    seen: str
    fix: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    phase: str | None = None  # in words, with the step and the collective
    stack: str = ""
    during: Phase | None = None
    routes: Routes = {}  # that the ranks had been given
    involved: tuple[Group, ...] = ()  # those to suspect, if a link is to blame
    is_link: bool = False  # whether the ranks were alive, and waited for or lost each other
    computing: list[int] | None = None  # the requests in the steps under way; None if unknown
    is_contained: bool = False  # whether nothing can have been written outside those steps' pages
    could_offload: bool = False  # as some rank said in Opened


FrontToEngine = Start | Model | Submit | Abort | Park | Resume
EngineToFront = Progress | Notice | Ready | Standby | Report | Incident | Fault
EngineToWorker = (
    Load
    | Put
    | Measure
    | Cuts
    | StepLimits
    | Capacity
    | StepPlan
    | Masks
    | Transfer
    | Park
    | Resume
)
WorkerToEngine = (
    Pulse
    | DeviceFacts
    | Progress
    | Notice
    | Opened
    | Measured
    | Costs
    | Loaded
    | Settled
    | StepResult
    | Transferred
    | Fault
)

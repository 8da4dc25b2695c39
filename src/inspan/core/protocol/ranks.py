"""Where the ranks of one replica run, and how they are joined."""

from typing import Literal

import msgspec

TransportName = Literal["none", "nccl", "gloo", "shm", "rdma", "tcp"]
LOOPBACK = ("127.0.0.1", "lo")  # the address and interface of ranks that are all on one machine
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}  # for a CPU stage's ranks


class Rank(msgspec.Struct, frozen=True):
    """Where one runs. Its host's name is only shown, since names clash and resolve wrongly."""

    machine: int  # equal for ranks that can share memory
    host: str
    address: str  # at which the other machines reach this one
    interface: str  # the one that has `address`
    device: int | None  # among the GPUs that it sees, or None in a CPU stage. Without any: the CPU
    threads: int  # its share of the machine's cores


class Placement(msgspec.Struct, frozen=True):
    """Rank r has the group rank r % tensor_size in pipeline stage r // tensor_size."""

    rank: int
    ranks: tuple[Rank, ...]
    tensor_size: int
    secret: bytes  # made at launch; sockets between ranks accept only peers that hold it
    stall_timeout: float = 25.0

    @property
    def own(self) -> Rank:
        return self.ranks[self.rank]

    @property
    def spans_machines(self) -> bool:
        return any(rank.machine != self.own.machine for rank in self.ranks)

    @property
    def stage_spans_machines(self) -> bool:
        stage = self.ranks[self.rank - self.tensor_rank :][: self.tensor_size]
        return any(rank.machine != self.own.machine for rank in stage)

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def stages(self) -> int:
        return len(self.ranks) // self.tensor_size


class DeviceFacts(msgspec.Struct, frozen=True, tag=True):
    """What a process finds once it has imported torch."""

    gpus: tuple[str, ...]  # each one's name and architecture
    is_rocm: bool
    versions: dict[str, str]  # of torch, triton, the GPU runtime and the collective library
    variables: dict[str, str]  # those of its environment that steer GPUs and collectives
    system: dict[str, str] = {}  # kernel, GPU driver and RDMA devices; machines may differ here


class LinkRoute(msgspec.Struct, frozen=True):
    """A way to join the ranks."""

    transport: TransportName = "none"
    in_graph: bool = False  # for the host path on GPUs: a Triton kernel, not staged copies
    environment: dict[str, str] = {}  # set before the ranks start
    bulk: "LinkRoute | None" = None  # the way for messages of `bulk_bytes` or more, if another
    bulk_bytes: int = 0

    @property
    def rungs(self) -> tuple["LinkRoute", ...]:
        """The one or two that it is made of."""
        if self.bulk is None:
            return (self,)
        environment = {} if self.bulk.environment else self.environment
        return LinkRoute(self.transport, self.in_graph, environment), self.bulk

    @property
    def name(self) -> str:
        settings = " and ".join(f"{name}={value}" for name, value in self.environment.items())
        name = f"in-graph {self.transport}" if self.in_graph else self.transport
        return f"{name} with {settings}" if settings else name


PLAINEST = LinkRoute("tcp")  # needs nothing of a GPU, a driver or a library


class RouteAdvice(msgspec.Struct, frozen=True):
    """What incidents have taught about the ladder. None of it is written to disk."""

    avoid: tuple[LinkRoute, ...] = ()  # rungs, unless no other works
    retest: tuple[LinkRoute, ...] = ()  # rungs whose remembered pass is not to be believed
    wants_plainest: bool = False

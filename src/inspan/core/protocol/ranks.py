"""Where the ranks of one replica run, and how they are joined."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

TransportName = Literal["none", "nccl", "gloo", "shm", "rdma", "tcp"]
LOOPBACK = ("127.0.0.1", "lo")  # the address and interface of ranks that are all on one machine
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}  # for a CPU stage's ranks
Group = tuple[int, ...]  # the ranks of a stage, or a rank and its like in the next stage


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
    """A way to join a group."""

    transport: TransportName = "none"
    in_graph: bool = False  # for the host path on GPUs: a Triton kernel, not staged copies
    environment: dict[str, str] = {}  # set before its ranks start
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
    def is_queued(self) -> bool:
        """Whether a GPU carries out its calls, after they have returned to the host."""
        return any(rung.in_graph or rung.transport == "nccl" for rung in self.rungs)

    @property
    def name(self) -> str:
        settings = " and ".join(f"{name}={value}" for name, value in self.environment.items())
        name = f"in-graph {self.transport}" if self.in_graph else self.transport
        return f"{name} with {settings}" if settings else name

    @property
    def full_name(self) -> str:
        return " and ".join(rung.name for rung in self.rungs)


Routes = dict[Group, LinkRoute]  # in the order of `groups_of`
GroupRung = tuple[Group, LinkRoute]
PLAINEST = LinkRoute("tcp")  # needs nothing of a GPU, a driver or a library


class RouteAdvice(msgspec.Struct, frozen=True):
    """What incidents have taught about the ladder. None of it is written to disk."""

    avoid: tuple[GroupRung, ...] = ()  # unless no other works
    retest: tuple[GroupRung, ...] = ()  # whose remembered pass is not to be believed
    plainest: tuple[Group, ...] = ()  # that are to take PLAINEST


def groups_of(ranks: int, tensor_size: int) -> list[Group]:
    """The stages that have several ranks, and then the pairs across stages."""
    stages = [tuple(range(first, first + tensor_size)) for first in range(0, ranks, tensor_size)]
    pairs: list[Group] = [(rank, rank + tensor_size) for rank in range(ranks - tensor_size)]
    return stages + pairs if tensor_size > 1 else pairs


def is_stage(group: Group, tensor_size: int) -> bool:
    return group[-1] - group[0] < tensor_size


def describe_groups(groups: Iterable[Group]) -> str:
    return f"ranks {', '.join(map(str, groups))}"


def describe_routes(names: Mapping[Group, str]) -> str:
    """With the groups of each, if they differ."""
    groups = {name: [g for g in names if names[g] == name] for name in names.values()}
    parts = [f"{name} for {describe_groups(those)}" for name, those in groups.items()]
    return "; ".join(parts if parts[1:] else groups)


def groups_in_json(routes: Routes) -> list[dict[str, object]]:
    return [
        {"ranks": group, "transport": route.transport, "route": route.full_name}
        for group, route in routes.items()
    ]


def environments_of(routes: Routes) -> dict[int, dict[str, str]]:
    """For each rank that needs one. The ladder sees to it that a rank's groups agree."""
    cured = {group: route.environment for group, route in routes.items() if route.environment}
    return {rank: environment for group, environment in cured.items() for rank in group}

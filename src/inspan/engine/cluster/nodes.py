"""What a Ray cluster holds, which node each rank goes to, and running a function on each node.

What asks the cluster attaches first, and raises InspanError if there is no cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.engine.cluster.attach import ask_head, attach

# Some releases of Ray hide every GPU from a task that has asked for none.
_LEAVE_GPUS_VISIBLE = {
    f"RAY_EXPERIMENTAL_NOSET_{name}_VISIBLE_DEVICES": "1" for name in ("CUDA", "HIP", "ROCR")
}


@dataclass(frozen=True)
class Node:
    id: str
    host: str  # for show: its name, and its address too if another machine has that name
    address: str  # the one that Ray uses
    is_local: bool
    total: dict[str, float]  # of each resource, such as "GPU" and "CPU"
    free: dict[str, float]


class NodeResult(NamedTuple):
    host: str
    address: str
    result: Any  # what the function returned, or an InspanError


def live_nodes() -> list[Node]:
    """This machine first."""
    attach()
    import ray
    from ray._private.state import available_resources_per_node

    table, free = ask_head(lambda: (ray.nodes(), available_resources_per_node()))
    here = ray.util.get_node_ip_address()
    addresses_by_name = defaultdict(set)
    for row in table:  # lost nodes count too, so that the others keep their names
        addresses_by_name[row["NodeManagerHostname"]].add(row["NodeManagerAddress"])
    nodes = []
    for row in table:
        if row["Alive"]:
            id_, name, at = row["NodeID"], row["NodeManagerHostname"], row["NodeManagerAddress"]
            host = name if len(addresses_by_name[name]) == 1 else f"{name} ({at})"
            nodes.append(Node(id_, host, at, at == here, row["Resources"], free.get(id_, {})))
    return sorted(nodes, key=lambda node: (not node.is_local, node.address))


def device_resource(nodes: list[Node]) -> str:
    """What a rank takes one of."""
    return "GPU" if any(node.total.get("GPU") for node in nodes) else "CPU"


def device_count() -> int:
    """The cluster's free GPUs. If it has no GPUs at all, the nodes that have a free CPU."""
    nodes = live_nodes()
    if device_resource(nodes) == "GPU":
        return sum(int(node.free.get("GPU", 0)) for node in nodes)
    return sum(node.free.get("CPU", 0) >= 1 for node in nodes)


def run_on_every_node(function: Callable[[], object], seconds: float = 60.0) -> list[NodeResult]:
    """Each call gets a process of its own, which sees its node's GPUs but reserves none."""
    nodes = live_nodes()
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    @ray.remote(
        num_cpus=0, max_calls=1, max_retries=0, runtime_env={"env_vars": _LEAVE_GPUS_VISIBLE}
    )
    def task() -> object:
        return function()

    calls = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False)).remote()
        for node in nodes
    ]
    deadline = Deadline("an answer", seconds)
    results = []
    for node, call in zip(nodes, calls, strict=True):
        try:
            result = ray.get(call, timeout=deadline.remaining)
        except (ray.exceptions.RayTaskError, ray.exceptions.WorkerCrashedError) as error:
            result = remote_fault(node.host, error)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(call, force=True)
            result = out_of_reach(node.host, f"Inspan {deadline}")
        except ray.exceptions.RayError as error:
            result = out_of_reach(node.host, rays_reason(error))
        results.append(NodeResult(node.host, node.address, result))
    return results


def out_of_reach(host: str, detail: str) -> InspanError:
    return InspanError(
        Cause.PEER_UNREACHABLE,
        f"{host} does not answer. {detail}.",
        "Check `ray status`, and that the machines allow all TCP between each other.",
    )


def rays_reason(error: Exception) -> str:
    return "Ray says: " + str(error).strip().rpartition("\n")[2].rstrip(".")


def remote_fault(host: str, error: Exception) -> InspanError:
    """What went wrong on a node, out of Ray's wrapping."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, InspanError):
        return InspanError(cause.cause, f"On {host}: {cause.seen}", cause.fix)
    text = str(cause).strip()
    if isinstance(cause, ImportError) or "No module named" in text:
        missing = text[max(0, text.rfind("No module named")) :].partition("\n")[0]
        return InspanError(
            Cause.MISSING_MODULE,
            f"On {host}: {missing}.",
            "Install the same Inspan on every machine, in the environment that runs `ray start`.",
        )
    return InspanError(
        Cause.INTERNAL_ERROR,
        f"On {host}: {type(cause).__name__}: {text}",
        "Look in Ray's logs on that machine, and report this as a bug.",
    )


def pack(free: Sequence[int], tensor_size: int, stages: int) -> list[int]:
    """For GPUs: as few machines as possible. Gives each rank an index into `free`."""
    left = list(free)
    ranks: list[int] = []
    while wanted := tensor_size * stages - len(ranks):
        # The smallest node that takes all the rest leaves the large ones to other replicas.
        if roomy := [node for node, room in enumerate(left) if room >= wanted]:
            return ranks + [min(roomy, key=left.__getitem__)] * wanted
        node = max(range(len(left)), key=left.__getitem__)
        count = left[node] // tensor_size * tensor_size or left[node]
        ranks += [node] * count
        left[node] -= count
    return ranks


def spread(free: Sequence[int], tensor_size: int, stages: int) -> list[int]:
    """For CPUs: as many machines as possible, since ranks on one share its memory bandwidth.

    A pipeline is spread by stages, and a lone tensor group by ranks.
    """
    taken: Counter[int] = Counter()

    def emptiest(wanted: int) -> int | None:
        roomy = [node for node, room in enumerate(free) if room - taken[node] >= wanted]
        return min(roomy, key=lambda node: (taken[node], -free[node]), default=None)

    def deal(count: int, unit: int) -> list[int]:
        dealt: list[int] = []
        while len(dealt) < count and (node := emptiest(unit)) is not None:
            taken[node] += unit
            dealt += [node] * unit
        return sorted(dealt)

    whole = deal(tensor_size * stages, tensor_size) if stages > 1 else []
    return whole + deal(tensor_size * stages - len(whole), 1)

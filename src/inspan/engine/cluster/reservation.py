"""A replica's share of the cluster: a placement group, with an agent on each of its nodes."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.engine.cluster.agent import Agent
from inspan.engine.cluster.agent_link import AgentLink
from inspan.engine.cluster.attach import ask_head
from inspan.engine.cluster.nodes import Node, pack, spread

# Ray's counts lag, as when an engine has just died, and other replicas choose at the same time.
_SETTLE_SECONDS = 5.0
_RACE_SECONDS = 30.0
_GRANT_SECONDS = 3.0
_AGENT_THREADS = 8
_PIN = 0.001  # of the resource that only one node has


@dataclass
class Reservation:
    group: PlacementGroup
    agents: list[AgentLink]
    agent_of_rank: list[AgentLink]
    is_released: bool = False

    def release(self) -> None:
        """Ray ends the agents with their group."""
        self.is_released = True
        with contextlib.suppress(InspanError):  # then Ray frees it when this process ends
            ask_head(lambda: ray.util.remove_placement_group(self.group), _GRANT_SECONDS)


def resources_of_ranks(settings: Settings, resource: str) -> list[str]:
    """What each rank takes one of. `resource` is for those outside --cpu-stages."""
    return ["CPU"] * settings.cpu_ranks + [resource] * (settings.replica_size - settings.cpu_ranks)


def reserve(
    settings: Settings, resource: str, secret: bytes, find_nodes: Callable[[], list[Node]]
) -> Reservation:
    """Among equals, the earlier nodes are taken."""
    settling = Deadline("Ray's counts to settle", _SETTLE_SECONDS)
    racing = Deadline("Ray to grant devices that it lists as free", _RACE_SECONDS)
    taken = resources_of_ranks(settings, resource)
    needs, size = Counter(taken), settings.tensor_parallel_size
    while not racing.passed:
        nodes, ranks = find_nodes(), list[int]()
        for kind, count in needs.items():
            if sum(_free(nodes, kind)) >= count:
                ranks += _choose(nodes, kind, size, count // size)
            elif settling.passed or _total(nodes, kind) < count:
                raise _too_few(settings, kind, count, nodes)
        if len(ranks) == len(taken) and (held := _claim(settings, taken, secret, nodes, ranks)):
            return held
        time.sleep(random.uniform(0.1, 0.5))  # or two replicas could collide again and again
    raise InspanError(Cause.NOT_ENOUGH_GPUS, f"Inspan {racing}.", "Check `ray status`.")


def _choose(nodes: list[Node], resource: str, tensor_size: int, stages: int) -> list[int]:
    free = _free(nodes, resource)
    if resource == "GPU":
        return pack(free, tensor_size, stages)
    # A machine without a card is in the cluster for its CPUs.
    bare = [0 if node.total.get("GPU") else n for node, n in zip(nodes, free, strict=True)]
    return spread(bare if sum(bare) >= tensor_size * stages else free, tensor_size, stages)


def _claim(
    settings: Settings, taken: list[str], secret: bytes, nodes: list[Node], ranks: list[int]
) -> Reservation | None:
    counts = {at: Counter[str]() for at in ranks}
    for at, resource in zip(ranks, taken, strict=True):
        counts[at][resource] += 1
    bundles = [{**own, f"node:{nodes[at].address}": _PIN} for at, own in counts.items()]
    group = ask_head(
        lambda: ray.util.placement_group(bundles), undo=ray.util.remove_placement_group
    )

    def hire(bundle: int, at: int) -> AgentLink:
        actor = ray.remote(Agent).options(
            num_cpus=0,
            num_gpus=counts[at]["GPU"],
            max_concurrency=_AGENT_THREADS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        )
        return AgentLink(nodes[at], actor.remote(settings, secret))

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(Reservation(group, [], []).release)
        if not ask_head(lambda: group.wait(_GRANT_SECONDS)):
            return None
        agents = ask_head(lambda: {at: hire(bundle, at) for bundle, at in enumerate(counts)})
        on_failure.pop_all()
    return Reservation(group, list(agents.values()), [agents[at] for at in ranks])


def _free(nodes: list[Node], resource: str) -> list[int]:
    return [int(node.free.get(resource, 0)) for node in nodes]


def _total(nodes: list[Node], resource: str) -> int:
    return sum(int(node.total.get(resource, 0)) for node in nodes)


def _too_few(settings: Settings, resource: str, needed: int, nodes: list[Node]) -> InspanError:
    sizes = f"-tp {settings.tensor_parallel_size} x -pp {settings.pipeline_parallel_size}"
    each = " for each replica" if settings.data_parallel_size > 1 else ""
    free = _free(nodes, resource)
    by_node = "; ".join(
        f"{node.host}: {count} of {_total([node], resource)}"
        for node, count in zip(nodes, free, strict=True)
    )
    return InspanError(
        Cause.NOT_ENOUGH_GPUS,
        f"{sizes} needs {needed} {resource}{'s' * (needed > 1)}"
        f"{each}, but the Ray cluster has {sum(free)} free of {_total(nodes, resource)} "
        f"({by_node}).",
        "Lower the sizes, join more machines, or end what holds the rest (see `ray status`). "
        f"If Ray miscounts a machine, give `ray start` --num-{resource.lower()}s.",
    )

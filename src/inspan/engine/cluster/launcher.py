"""Starting a replica's processes on the nodes of a Ray cluster."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inspan.checkpoint.locate import is_from_hub
from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.ranks import LOOPBACK, Rank
from inspan.core.settings import Settings
from inspan.engine.cluster import copies
from inspan.engine.cluster.agent_link import AgentLink, RemoteProcess
from inspan.engine.cluster.nodes import Node, device_resource, live_nodes
from inspan.engine.cluster.reservation import Reservation, reserve, resources_of_ranks
from inspan.engine.cluster.variables import steering_variables
from inspan.engine.launcher import Environments, Launcher, Notify, environment_of

LOST_NODE_SECONDS = 300.0  # time for a machine to boot and join again
SPARE_AFTER_SECONDS = 10.0  # a spare may have to fetch the model, so the lost node goes first
_SILENCE_MARGIN_SECONDS = 5.0  # past the stall timeout, so that the engine gives the verdict
_DOWNLOAD_SECONDS = 6 * 3600.0
_READ_SECONDS = 600.0  # for samples of every file, from a cold network disk
_POLL_SECONDS = 0.5


class RayLauncher(Launcher):
    def __init__(self, settings: Settings, replica: int, notify: Notify) -> None:
        super().__init__(settings)
        self._replica = replica
        self._notify = notify
        self._resource = device_resource(live_nodes())  # for good: CPUs are no spare for a GPU
        if settings.cpu_stages:
            self._resource = "GPU" if settings.gpu_count else "CPU"
        elif self._resource == "CPU" and replica == 0:
            notify("Ray counts no GPUs in this cluster, so the ranks run on its CPUs.")
        self._held = self._reserve(avoiding=set())

    def start(self, module: str, incoming_type: Any, envs: Environments) -> Sequence[RemoteProcess]:
        silence = self.settings.stall_seconds + _SILENCE_MARGIN_SECONDS
        # A machine without a rank is only known to be on Ray's network.
        has_local_rank = any(agent.node.is_local for agent in self._held.agents)
        processes = []
        with contextlib.ExitStack() as on_failure:
            for index, agent in enumerate(self._held.agent_of_rank):
                rank = self.ranks[index]
                at = rank.address if has_local_rank else agent.node.address
                own = environment_of(rank, envs.get(index, {}))
                process = RemoteProcess(agent, at, self.secret, module, incoming_type, own, silence)
                on_failure.callback(process.stop, grace_seconds=0)
                processes.append(process)
            on_failure.pop_all()
        return processes

    def model_folders(self, folder: str) -> list[str]:
        from_hub = is_from_hub(self.settings.model)
        seconds = _DOWNLOAD_SECONDS if from_hub else _READ_SECONDS
        found = _ask_all(self._held.agents, "find_model", folder, from_hub, seconds=seconds)
        ours = copies.describe_model(self.settings, Path(folder))
        theirs = {agent.node.host: files for agent, (_, files) in found.items()}
        if different := copies.differences({"this machine": ours} | theirs):
            raise InspanError(
                Cause.MODEL_DAMAGED,
                f"The machines' copies of the model differ: {different}.",
                "Copy the same files to every machine.",
            )
        return [found[agent][0] for agent in self._held.agent_of_rank]

    def renew(self) -> None:
        if not (lost := self._lost_agents()):
            return
        hosts = " and ".join(agent.node.host for agent in lost)
        deadline = Deadline(f"{hosts} or a spare", LOST_NODE_SECONDS)
        first_refusal = Deadline(hosts, SPARE_AFTER_SECONDS)
        self._notify(f"Lost touch with {hosts}. Waiting {deadline.seconds:g} s for it or a spare.")
        reason = ""
        while lost:
            if deadline.passed:
                raise InspanError(
                    Cause.PEER_UNREACHABLE,
                    f"The engine {deadline}. {reason}".strip(),
                    "Mend the machine or its network, run `ray start` on it, and start again.",
                )
            if first_refusal.passed or all(agent.is_dead for agent in lost):
                try:
                    if self._move(avoiding={agent.node.id for agent in lost if not agent.is_dead}):
                        break
                except InspanError as error:
                    reason = error.seen
            time.sleep(_POLL_SECONDS)
            lost = self._lost_agents()
        hosts = " and ".join(agent.node.host for agent in self._held.agents)
        self._notify(f"Going on with {hosts}.")

    def close(self) -> None:
        self._held.release()

    def _lost_agents(self) -> list[AgentLink]:
        """The others are left with no processes."""
        lost = []
        for agent in self._held.agents:
            with contextlib.suppress(InspanError):
                if agent.answers() and not self._held.is_released:
                    agent.result(agent.actor.stop_all.remote())
                    continue
            lost.append(agent)
        return lost

    def _move(self, avoiding: set[str]) -> bool:
        """What is held is given up only once there is enough to take its place."""
        nodes = self._candidates(avoiding)
        taken = resources_of_ranks(self.settings, self._resource)
        room = Counter({kind: sum(int(n.free.get(kind, 0)) for n in nodes) for kind in taken})
        if not self._held.is_released:
            # By address: when Ray is restarted on a machine, our group gets its devices again.
            addresses = {node.address for node in nodes}
            held = zip(taken, self._held.agent_of_rank, strict=True)
            room.update(kind for kind, agent in held if agent.node.address in addresses)
        if Counter(taken) - room:
            return False
        self._held.release()
        self._held = self._reserve(avoiding)
        return True

    def _candidates(self, avoiding: set[str]) -> list[Node]:
        """Replicas that choose at the same moment begin at different nodes."""
        nodes = [node for node in live_nodes() if node.id not in avoiding]
        first = self._replica % max(1, len(nodes))
        return nodes[first:] + nodes[:first]

    def _reserve(self, avoiding: set[str]) -> Reservation:
        held = reserve(
            self.settings, self._resource, self.secret, lambda: self._candidates(avoiding)
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(held.release)
            self._compare_software(held.agents)
            self._send_variables(held.agents)
            self.ranks = self._describe_ranks(held)
            on_failure.pop_all()
        return held

    def _compare_software(self, agents: list[AgentLink]) -> None:
        found = _ask_all(agents, "describe_software")
        theirs = {agent.node.host: inspan for agent, (inspan, _) in found.items()}
        if different := copies.differences({"this machine": copies.describe_inspan()} | theirs):
            raise InspanError(
                Cause.VERSION_SKEW,
                f"{different}.",
                "Install the same Inspan on every machine, in the environment that runs Ray.",
            )
        # Not a fault: an AMD machine and an NVIDIA one cannot have the same build.
        libraries = {agent.node.host: versions for agent, (_, versions) in found.items()}
        if different := copies.differences(libraries):
            self._notify(f"The machines' libraries differ: {different}.")

    def _send_variables(self, agents: list[AgentLink]) -> None:
        steering = steering_variables(os.environ)
        for agent in agents:
            call = agent.actor.adopt_variables.remote(steering, agent.node.is_local)
            if left_out := agent.result(call):
                self._notify(
                    f"Not copied to {agent.node.host}, being particular to one machine: "
                    f"{', '.join(left_out)}. Set what it needs there, before `ray start`."
                )

    def _describe_ranks(self, held: Reservation) -> tuple[Rank, ...]:
        chosen = _ask_all(held.agents, "chosen_address")
        # An address that the user chose on one machine draws the others onto its network.
        by_weight = sorted(held.agents, key=lambda agent: not chosen[agent])
        found = {}
        for agent in held.agents:
            peer = next((other for other in by_weight if other is not agent), agent)
            call = agent.actor.describe_node.remote(chosen[peer] or peer.node.address)
            found[agent] = agent.result(call)
        ranks, first_gpu = [], self.settings.cpu_ranks
        on_cpus, others = held.agent_of_rank[:first_gpu], held.agent_of_rank[first_gpu:]
        for rank, agent in enumerate(held.agent_of_rank):
            address, interface, cores = found[agent]
            if len(held.agents) == 1:
                address, interface = LOOPBACK
            if rank < first_gpu:
                device, threads = None, self._cpu_threads(agent.node, cores, on_cpus.count(agent))
            else:
                device = others[: rank - first_gpu].count(agent)
                threads = self._share_of_cores(agent.node, cores, others.count(agent))
            machine = held.agents.index(agent)
            ranks.append(Rank(machine, agent.node.host, address, interface, device, threads))
        return tuple(ranks)

    def _share_of_cores(self, node: Node, cores: int, ranks_here: int) -> int:
        if self._resource == "GPU":
            return max(1, cores // int(node.total["GPU"]))
        return self._cpu_threads(node, cores, ranks_here)

    def _cpu_threads(self, node: Node, cores: int, ranks_here: int) -> int:
        replicas = max(self.settings.data_parallel_size, self._replica + 1)
        on_cpus = self.settings.cpu_ranks or self.settings.replica_size
        even_share = math.ceil(replicas * on_cpus / len(live_nodes()))
        return max(1, min(cores, int(node.total["CPU"])) // max(ranks_here, even_share))


def _ask_all(
    agents: list[AgentLink], method: str, *arguments: object, **limits: float
) -> dict[AgentLink, Any]:
    calls = {agent: getattr(agent.actor, method).remote(*arguments) for agent in agents}
    return {agent: agent.result(call, **limits) for agent, call in calls.items()}

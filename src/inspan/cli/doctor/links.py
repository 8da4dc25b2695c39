"""`doctor`'s test of the transports. Unlike a start, it neither reads nor keeps verdicts."""

from collections.abc import Sequence
from contextlib import closing

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.ranks import LinkRoute
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.examination import Examination
from inspan.engine.ladder.link_tester import LinkTester
from inspan.engine.ladder.rungs import chains, members_of
from inspan.engine.ladder.verdict import Verdict, climb
from inspan.engine.launcher import Notify, open_launcher

_UNTESTED = "The transports between ranks"


class TransportResult(msgspec.Struct, frozen=True):
    name: str
    passed: bool


def try_transports(
    nodes: Sequence[Examination], on_ray: bool, notes: Notes, notify: Notify
) -> list[TransportResult]:
    tensors = [each for node in nodes for each in node.probes if each.probe.name == "tensor"]
    works = [each.outcome.result == "passed" for each in tensors]
    if not all(works) or not all(node.probes for node in nodes):
        notes.unchecked.append(f"{_UNTESTED}: not every device is known to work.")
        return []
    has_rdma = all(any(port.is_active for port in node.machine.rdma_ports) for node in nodes)
    try:
        settings = _on_cluster() if on_ray else _on_gpus([g for t in tensors for g in t.probe.gpus])
        if settings is None:
            notes.unchecked.append(f"{_UNTESTED}: there are not two free GPUs or nodes to join.")
            return []
        verdicts = _climb_every_chain(settings, has_rdma, notify)
    except InspanError as error:
        notes.fault(Cause(error.cause), error.seen, error.fix)
        return []
    for verdict in verdicts:
        if fault := verdict.fault:
            seen = f"The transport {verdict.route.name} failed. {fault.seen}"
            notes.fault(Cause(fault.cause), seen, fault.fix)
    return [TransportResult(verdict.route.name, not verdict.fault) for verdict in verdicts]


def _on_gpus(gpus: list[int]) -> Settings | None:
    settings = Settings(model="", tensor_parallel_size=len(gpus), device_ids=tuple(gpus))
    return settings if len(gpus) > 1 else None


def _on_cluster() -> Settings | None:
    from inspan.engine.cluster.nodes import device_count

    ranks = device_count()
    settings = Settings(model="", tensor_parallel_size=ranks, distributed_executor_backend="ray")
    return settings if ranks > 1 else None


def _climb_every_chain(settings: Settings, has_rdma: bool, notify: Notify) -> list[Verdict]:
    with (
        closing(open_launcher(settings, 0, notify)) as launcher,
        closing(LinkTester(launcher, settings)) as tester,
    ):
        facts = [rank.facts for rank in tester.start({})]
        (members,) = members_of(settings, launcher.ranks, facts)  # all the devices, as one stage

        def judge(route: LinkRoute) -> Verdict:
            notify(f"Testing {route.name}.")
            return tester.try_rung(members.group, route)

        verdicts = []
        for chain in chains(settings, members, {}):
            verdicts += climb([r for r in chain if has_rdma or r.transport != "rdma"], judge)
        return verdicts

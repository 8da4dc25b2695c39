"""A replica's groups, and the ways to join each of them, best first."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.protocol.ranks import (
    DeviceFacts,
    Group,
    LinkRoute,
    Rank,
    Routes,
    TransportName,
    groups_of,
    is_stage,
)
from inspan.core.settings import Settings

_IPC_MODE = "HSA_ENABLE_IPC_MODE_LEGACY"


class Members(NamedTuple):
    """What is known of a group's ranks."""

    group: Group
    ranks: list[Rank]
    facts: list[DeviceFacts]
    is_stage: bool
    is_in_cluster: bool  # whether the replica spans machines

    @property
    def is_spread(self) -> bool:
        return len({rank.machine for rank in self.ranks}) > 1

    @property
    def has_library(self) -> bool:
        """NCCL joins neither RCCL nor another version of itself, and a CPU has neither."""
        libraries = {(rank.is_rocm, rank.versions.get("collectives")) for rank in self.facts}
        return len(libraries) == 1 and all(rank.gpus for rank in self.facts)


def members_of(
    settings: Settings, ranks: Sequence[Rank], facts: Sequence[DeviceFacts]
) -> list[Members]:
    """For each group. Raises if the devices, or --transport, do not suit the replica."""
    _require_gpus_everywhere(ranks, facts)
    size, is_spread = settings.tensor_parallel_size, len({rank.machine for rank in ranks}) > 1
    groups = [
        Members(g, [ranks[r] for r in g], [facts[r] for r in g], is_stage(g, size), is_spread)
        for g in groups_of(len(ranks), size)
    ]
    if settings.transport == "nccl" and not any(rank.gpus for rank in facts):
        raise _impossible("--transport nccl needs GPUs, and these ranks run on CPUs.")
    if settings.transport == "nccl" and not any(members.has_library for members in groups):
        raise _impossible(
            "--transport nccl joins only GPUs with one vendor and one version of its library, "
            "and no group of these ranks has that."
        )
    if settings.transport == "shm" and is_spread:
        raise _impossible("--transport shm needs one machine, and these ranks are on several.")
    return groups


def chains(settings: Settings, members: Members, chosen: Routes) -> list[list[LinkRoute]]:
    """The first rung of each chain that passes is a candidate. `chosen` has the groups before."""
    host = rungs_of("rdma" if members.is_spread else "shm", settings, members)
    if members.is_spread and any(r.variables.get("NCCL_IB_DISABLE") == "1" for r in members.facts):
        host = []
    host += rungs_of("tcp", settings, members)
    if exemption(settings, members, chosen):
        return [host]
    library = _library_rungs(members, chosen)
    if settings.transport != "auto":
        is_library = settings.transport == "nccl"
        return [library if is_library else rungs_of(settings.transport, settings, members)]
    vendor = library or rungs_of("gloo", settings, members)
    return [vendor + host] if settings.disable_custom_all_reduce else [host, vendor]


def exemption(settings: Settings, members: Members, chosen: Routes) -> str:
    """Why a forced transport is not for this group, if it is not."""
    if settings.transport in ("rdma", "tcp") and members.is_in_cluster and not members.is_spread:
        return "it is for between machines"
    if settings.transport == "nccl" and not members.has_library:
        return "they are not GPUs with one vendor and one version of its library"
    if settings.transport == "nccl" and not _library_rungs(members, chosen):
        return "their other groups need different variables"
    return ""


def rungs_of(transport: TransportName, settings: Settings, members: Members) -> list[LinkRoute]:
    if transport == "nccl":
        return _library_rungs(members, {})
    has_kernel = (
        transport != "gloo"
        and members.is_stage
        and not settings.disable_custom_all_reduce
        and all(rank.gpus and "triton" in rank.versions for rank in members.facts)
    )
    return (
        [LinkRoute(transport, in_graph=True), LinkRoute(transport)]
        if has_kernel
        else [LinkRoute(transport)]
    )


def _library_rungs(members: Members, chosen: Routes) -> list[LinkRoute]:
    """A process has one environment, which the first of its groups to take the library settles."""
    settled = [
        route.environment
        for group, route in chosen.items()
        if set(group) & set(members.group) and any(r.transport == "nccl" for r in route.rungs)
    ]
    cures = _cures(members.facts) if members.has_library else []
    return [LinkRoute("nccl", environment=c) for c in cures if all(c == s for s in settled)]


def has_racy_protocol(facts: Sequence[DeviceFacts]) -> bool:
    """From 2.27.7, RCCL's default protocol hangs on gfx12 by a race that a short test can pass."""
    return any(
        [int(n) for n in re.findall(r"\d+", rank.versions.get("collectives", ""))[:3]] >= [2, 27, 7]
        and any("(gfx12" in gpu for gpu in rank.gpus)
        and "NCCL_PROTO" not in rank.variables
        for rank in facts
    )


def _cures(facts: Sequence[DeviceFacts]) -> list[dict[str, str]]:
    """No cure first, then one at a time. An NCCL_ variable that the user set is left alone."""
    cures = [
        {name: value}
        for name, value in (("NCCL_PROTO", "Simple"), ("NCCL_P2P_DISABLE", "1"))
        if not any(name in rank.variables for rank in facts)
    ]
    if any(rank.is_rocm for rank in facts):  # its default has changed back and forth
        in_use = {rank.variables.get(_IPC_MODE) for rank in facts}
        cures += [{_IPC_MODE: value} for value in "01" if in_use != {value}]
    if has_racy_protocol(facts):
        cures = [{"NCCL_PROTO": "Simple"} | cure for cure in cures]
    return [{}, *cures]


def _require_gpus_everywhere(ranks: Sequence[Rank], facts: Sequence[DeviceFacts]) -> None:
    """Or nowhere. Only --cpu-stages mixes the two, since a CPU that stands in is far slower."""
    wanting = [(r.host, its) for r, its in zip(ranks, facts, strict=True) if r.device is not None]
    without = sorted({host for host, its in wanting if not its.gpus})
    if without and any(rank.gpus for rank in facts):
        raise InspanError(
            Cause.GPU_NOT_ACCESSIBLE,
            f"PyTorch finds no GPU on {', '.join(without)}, though it does for the other ranks.",
            "Run `inspan doctor` there. For stages on CPUs, pass --cpu-stages.",
        )


def _impossible(seen: str) -> InspanError:
    return bad_setting(seen, "Leave --transport out.")

"""The ways to join a set of ranks, best first."""

import re
from collections.abc import Sequence

from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.protocol.ranks import DeviceFacts, LinkRoute, Rank, TransportName
from inspan.core.settings import Settings

_IPC_MODE = "HSA_ENABLE_IPC_MODE_LEGACY"


def chains(
    settings: Settings, ranks: Sequence[Rank], facts: Sequence[DeviceFacts]
) -> list[list[LinkRoute]]:
    """The first rung of each chain that passes is a candidate."""
    _require_gpus_everywhere(ranks, facts)
    has_gpus = any(rank.gpus for rank in facts)
    is_spread = len({rank.machine for rank in ranks}) > 1
    if settings.transport == "nccl" and not has_gpus:
        raise _impossible("--transport nccl needs GPUs, and these ranks run on CPUs.")
    if settings.transport == "nccl" and not has_library(settings, facts):
        raise _impossible(
            "--transport nccl joins only GPUs with one vendor and one version of its library, "
            "and no group of these ranks has that."
        )
    if settings.transport == "shm" and is_spread:
        raise _impossible("--transport shm needs one machine, and these ranks are on several.")
    if settings.transport != "auto":
        return [rungs_of(settings.transport, settings, facts)]
    vendor = rungs_of("nccl" if has_library(settings, facts) else "gloo", settings, facts)
    host = rungs_of("rdma" if is_spread else "shm", settings, facts)
    if is_spread and any(rank.variables.get("NCCL_IB_DISABLE") == "1" for rank in facts):
        host = []
    host += rungs_of("tcp", settings, facts)
    return [vendor + host] if settings.disable_custom_all_reduce else [host, vendor]


def rungs_of(
    transport: TransportName, settings: Settings, facts: Sequence[DeviceFacts]
) -> list[LinkRoute]:
    if transport == "nccl":
        return [LinkRoute("nccl", environment=cure) for cure in _cures(facts)]
    has_kernel = (
        transport != "gloo"
        and settings.tensor_parallel_size > 1
        and not settings.disable_custom_all_reduce
        and settings.gpu_count > 0
        and all(rank.gpus and "triton" in rank.versions for rank in facts[settings.cpu_ranks :])
    )
    return (
        [LinkRoute(transport, in_graph=True), LinkRoute(transport)]
        if has_kernel
        else [LinkRoute(transport)]
    )


def has_library(settings: Settings, facts: Sequence[DeviceFacts]) -> bool:
    """Whether NCCL or RCCL can join any stage, or pair across stages. Others take the host path."""
    size = settings.tensor_parallel_size
    libraries = [rank.gpus and (rank.is_rocm, rank.versions.get("collectives")) for rank in facts]
    stages = [libraries[first : first + size] for first in range(0, len(facts), size)]
    groups = [*stages * (size > 1), *zip(libraries, libraries[size:], strict=False)]
    return any(group[0] and len(set(group)) == 1 for group in groups)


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

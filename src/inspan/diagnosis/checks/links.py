"""What stands between this machine's cards, and between it and other machines."""

from inspan.core.errors import Cause
from inspan.diagnosis.checks.notes import Notes, size
from inspan.diagnosis.machine.cards import Card
from inspan.diagnosis.machine.host import Machine
from inspan.diagnosis.machine.network import RdmaPort, named_interfaces

_SHM_FOR_EACH_CARD = 64 << 20
_LEAST_MEMLOCK = 256 << 20
_SMALL_BAR = 256 << 20


def check_peers(machine: Machine, cards: list[Card], notes: Notes) -> None:
    """Many sound machines show these signs, so only a failed transfer makes them a fault."""
    if len(cards) < 2:
        return
    if machine.shm_free is not None and machine.shm_free < _SHM_FOR_EACH_CARD * len(cards):
        seen = f"/dev/shm has {size(machine.shm_free)} free, for {len(cards)} GPUs."
        notes.fault(Cause.SHM_TOO_SMALL, seen)
    slots = [card.slot for card in cards]
    if any(slot.acs_redirects is None for slot in slots):
        notes.unchecked.append("ACS on the PCI bridges, which only root can read.")
    signs = {
        "the IOMMU translates their addresses": any("DMA" in (s.iommu or "") for s in slots),
        "ACS redirects their traffic": any(slot.acs_redirects for slot in slots),
        "a BAR is small": any(0 < (slot.largest_bar or 0) <= _SMALL_BAR for slot in slots),
        "the driver forbids peer DMA": any(card.allows_peers is False for card in cards),
    }
    if shown := [sign for sign, holds in signs.items() if holds]:
        seen = f"Direct transfers between the GPUs may fail: {'; '.join(shown)}."
        notes.advise(Cause.P2P_BROKEN, seen)
    is_legacy = machine.variables.get("HSA_ENABLE_IPC_MODE_LEGACY") == "1"
    if is_legacy and machine.versions.get("amdgpu") == "in-tree":
        notes.advise(
            Cause.P2P_BROKEN,
            "HSA_ENABLE_IPC_MODE_LEGACY=1 needs AMD's DKMS driver, and this is the kernel's own.",
            "If hipIpcGetMemHandle fails, set HSA_ENABLE_IPC_MODE_LEGACY=0.",
        )


def check_interfaces(machine: Machine, notes: Notes) -> None:
    if not machine.interfaces:
        return
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        value = machine.variables.get(name, "")
        needed = len(value.split(",")) if name.startswith("GLOO") else 1
        if value and len(named_interfaces(name, value, machine.interfaces)) < needed:
            seen = f"{name} is {value}, and the interfaces are {', '.join(machine.interfaces)}."
            notes.fault(Cause.WRONG_INTERFACE, seen)


def check_rdma(machine: Machine, has_gpus: bool, notes: Notes) -> None:
    ports = [port for port in machine.rdma_ports if port.is_active]
    if not ports or machine.variables.get("NCCL_IB_DISABLE") == "1":
        return
    if not machine.has_rdma_files:
        seen = f"{ports[0].name} is up, but /dev/infiniband is absent, so TCP will be used."
        notes.advise(Cause.RDMA_MISCONFIGURED, seen)
        return
    if machine.memlock is not None and machine.memlock < _LEAST_MEMLOCK:
        seen = f"{ports[0].name} is up, and only {size(machine.memlock)} of memory may be locked."
        notes.add(Cause.MEMLOCK_LIMIT, seen, is_fault=has_gpus)
    index = machine.variables.get("NCCL_IB_GID_INDEX", "")
    roce = [port for port in ports if port.link_layer == "Ethernet"]
    if index.isdecimal() and roce:
        _check_gid(roce, int(index), notes)


def _check_gid(ports: list[RdmaPort], index: int, notes: Notes) -> None:
    gids = [gid for port in ports for gid in port.gids]
    routed = [gid for gid in gids if gid.is_routable]
    if any(gid.index == index for gid in routed):
        return
    chosen = next((gid for gid in gids if gid.index == index), None)
    entry = f"{chosen.kind} for {chosen.address}" if chosen else "empty"
    better = f", or set it to {routed[0].index} (RoCE v2 for {routed[0].address})" if routed else ""
    notes.add(
        Cause.RDMA_MISCONFIGURED,
        f"NCCL_IB_GID_INDEX is {index}, and on {ports[0].name} that entry is {entry}.",
        f"Unset NCCL_IB_GID_INDEX{better}.",
        is_fault=chosen is None,
    )

"""Finding the RDMA device, port and GID that belong to one of this machine's addresses."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.machine.network import RdmaPort, read_rdma_ports

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    gid_index: int
    gid: ipaddress.IPv6Address
    is_ethernet: bool

    @property
    def address(self) -> _Address:
        return self.gid.ipv4_mapped or self.gid


def find_port(address: str, root: Path = Path("/")) -> Port:
    """The RoCE v2 GID of `address`; else InfiniBand; else RoCE v2 on another interface."""
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        raise misconfigured("NCCL_IB_DISABLE=1 turns RDMA off.", "Unset it to use RDMA.")
    if not (present := read_rdma_ports(root)):
        raise misconfigured(
            "This machine has no RDMA device.",
            "If it has such a card, load its driver, and give a container /dev/infiniband.",
        )
    wanted = ipaddress.ip_address(address.partition("%")[0])
    ports = [port for found in present for port in _usable(found)]
    if not ports:
        chosen = [name for name in ("NCCL_IB_HCA", "NCCL_IB_GID_INDEX") if os.environ.get(name)]
        raise misconfigured(
            "No RDMA port is active with an InfiniBand or RoCE v2 address"
            + (f" that {' and '.join(chosen)} allow." if chosen else "."),
            "Bring the link up and give it an IP address; `rdma link` shows its state."
            + (f" Or unset {' and '.join(chosen)}." if chosen else ""),
        )
    return min(
        ports, key=lambda port: (port.address != wanted, port.is_ethernet, port.address.version)
    )


def fabric_setting(name: str, most: int) -> int:
    """One of NCCL's numbers, such as the traffic class. Unset or below zero means 0."""
    text = os.environ.get(name) or "0"
    with contextlib.suppress(ValueError):
        if (number := int(text, 0)) <= most:
            return max(0, number)
    raise misconfigured(f"{name} cannot be {text!r}.", f"Give a number up to {most}, or unset it.")


def misconfigured(seen: str, fix: str) -> InspanError:
    return InspanError(Cause.RDMA_MISCONFIGURED, seen, fix)


def _usable(port: RdmaPort) -> Iterator[Port]:
    device, _, number = port.name.rpartition(":")
    is_ethernet = port.link_layer == "Ethernet"
    chosen = os.environ.get("NCCL_IB_GID_INDEX", "")  # NCCL's -1 means any
    for gid in port.gids if port.is_active and _is_allowed(device, number) else ():
        if gid.index == int(chosen) if chosen.isdigit() else gid.is_routable or not is_ethernet:
            address = gid.address if ":" in gid.address else f"::ffff:{gid.address}"
            yield Port(device, int(number), gid.index, ipaddress.IPv6Address(address), is_ethernet)


def _is_allowed(device: str, number: str) -> bool:
    """NCCL_IB_HCA lists `prefix[:port[:rail[:plane]]]`. ^ excludes them; = takes whole names."""
    choice = os.environ.get("NCCL_IB_HCA", "")
    excludes, choice = choice.startswith("^"), choice.removeprefix("^")
    is_exact, choice = choice.startswith("="), choice.removeprefix("=")
    entries = [f"{entry}:".split(":")[:2] for entry in choice.split(",") if entry]
    is_listed = any(
        (device == name if is_exact else device.startswith(name)) and port in ("", number)
        for name, port in entries
    )
    return not entries or is_listed != excludes

"""Finding the RDMA device, port and GID that belong to one of this machine's addresses."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from inspan.core.errors import Cause, InspanError

DEVICES = Path("/sys/class/infiniband")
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


def find_port(address: str, devices: Path = DEVICES) -> Port:
    """The RoCE v2 GID of `address`; else InfiniBand; else RoCE v2 on another interface."""
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        raise misconfigured("NCCL_IB_DISABLE=1 turns RDMA off.", "Unset it to use RDMA.")
    if not any(devices.glob("*/ports/*")):
        raise misconfigured(
            "This machine has no RDMA device.",
            "If it has such a card, load its driver, and give a container /dev/infiniband.",
        )
    wanted = ipaddress.ip_address(address.partition("%")[0])
    ports = [port for folder in sorted(devices.glob("*/ports/*")) for port in _usable(folder)]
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


def _usable(folder: Path) -> Iterator[Port]:
    device, number = folder.parent.parent.name, int(folder.name)
    if not _read(folder / "state").endswith(": ACTIVE") or not _is_allowed(device, number):
        return
    is_ethernet = _read(folder / "link_layer") == "Ethernet"
    chosen = os.environ.get("NCCL_IB_GID_INDEX", "")
    is_chosen = chosen.isdigit()  # NCCL's -1 means any
    indexes = [int(chosen)] if is_chosen else sorted(int(e.name) for e in folder.glob("gids/*"))
    for index in indexes:
        gid = ipaddress.IPv6Address(_read(folder / f"gids/{index}") or "::")
        is_routable = _read(folder / f"gid_attrs/types/{index}") == "RoCE v2"
        if not gid.is_unspecified and (
            is_chosen or not is_ethernet or (is_routable and not gid.is_link_local)
        ):
            yield Port(device, number, index, gid, is_ethernet)


def _is_allowed(device: str, number: int) -> bool:
    """NCCL_IB_HCA lists `prefix[:port[:rail[:plane]]]`. ^ excludes them; = takes whole names."""
    choice = os.environ.get("NCCL_IB_HCA", "")
    excludes, choice = choice.startswith("^"), choice.removeprefix("^")
    is_exact, choice = choice.startswith("="), choice.removeprefix("=")
    entries = [f"{entry}:".split(":")[:2] for entry in choice.split(",") if entry]
    is_listed = any(
        (device == name if is_exact else device.startswith(name)) and port in ("", str(number))
        for name, port in entries
    )
    return not entries or is_listed != excludes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # as the attributes of an unused GID do
        return ""

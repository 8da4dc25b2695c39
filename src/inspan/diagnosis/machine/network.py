"""Network interfaces and RDMA ports."""

import ipaddress
from collections.abc import Collection
from pathlib import Path

import msgspec

from inspan.diagnosis.machine import sysfs


class Gid(msgspec.Struct, frozen=True):
    index: int
    address: str
    kind: str  # such as "RoCE v2"
    interface: str

    @property
    def is_routable(self) -> bool:
        return self.kind == "RoCE v2" and not self.address.startswith("fe80")


class RdmaPort(msgspec.Struct, frozen=True):
    name: str
    is_active: bool
    link_layer: str
    gids: tuple[Gid, ...]  # those in use


def read_interfaces(root: Path) -> list[str]:
    return [interface.name for interface in sysfs.children(root / "sys/class/net")]


def named_interfaces(variable: str, value: str, interfaces: Collection[str]) -> list[str]:
    """NCCL takes prefixes, whole names after "=", and exclusions after "^". Gloo takes names."""
    matches = str.__eq__ if "=" in value[:2] or variable.startswith("GLOO") else str.startswith
    patterns = value.lstrip("^=").split(",")
    named = [own for pattern in patterns for own in interfaces if matches(own, pattern)]
    return [own for own in interfaces if own not in named] if value.startswith("^") else named


def read_rdma_ports(root: Path = Path("/")) -> list[RdmaPort]:
    return [
        RdmaPort(
            f"{device.name}:{port.name}",
            is_active=sysfs.text(port / "state").endswith("ACTIVE"),
            link_layer=sysfs.text(port / "link_layer"),
            gids=tuple(filter(None, map(_gid, sysfs.children(port / "gids")))),
        )
        for device in sysfs.children(root / "sys/class/infiniband")
        for port in sysfs.children(device / "ports")
    ]


def _gid(file: Path) -> Gid | None:
    try:
        address = ipaddress.IPv6Address(sysfs.text(file))
    except ValueError:
        return None
    if not any(address.packed[8:]):  # an unused entry is zero after its prefix
        return None
    attributes = file.parent.parent / "gid_attrs"
    return Gid(
        int(file.name),
        str(address.ipv4_mapped or address),
        sysfs.text(attributes / "types" / file.name),
        sysfs.text(attributes / "ndevs" / file.name),
    )

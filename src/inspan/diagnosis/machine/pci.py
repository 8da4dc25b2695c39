"""What a card's place on the PCI bus does to transfers between cards."""

import os
import struct
from pathlib import Path

import msgspec

from inspan.diagnosis.machine import sysfs

_DEVICES = "sys/bus/pci/devices"
_VENDORS = {0x1002: "AMD", 0x10DE: "NVIDIA"}
_GPU_CLASSES = (0x03, 0x12)  # displays and accelerators
_NOT_FOR_COMPUTE = ("vfio-pci", "radeon")  # lent to a virtual machine, or too old
_EXTENDED_CONFIG = 0x100
_MOST_CAPABILITIES = 64
_ACS = 0x000D
_ACS_REDIRECTS = 0b1100


class Slot(msgspec.Struct, frozen=True):
    address: str
    iommu: str | None = None  # identity passes addresses through, and DMA translates them
    acs_redirects: bool | None = None  # only root can read this
    largest_bar: int | None = None


def gpu_addresses(root: Path, vendor: str) -> list[str]:
    """Whether or not a driver has taken them."""
    return [
        device.name
        for device in sysfs.children(root / _DEVICES)
        if _VENDORS.get(sysfs.number(device / "vendor") or 0) == vendor
        and (sysfs.number(device / "class") or 0) >> 16 in _GPU_CLASSES
        and Path(os.path.realpath(device / "driver")).name not in _NOT_FOR_COMPUTE
    ]


def read_slot(root: Path, address: str) -> Slot:
    device = Path(os.path.realpath(root / _DEVICES / address))
    regions = [line.split() for line in sysfs.text(device / "resource").splitlines()]
    bars = [int(end, 16) - int(start, 16) + 1 for start, end, _ in regions[:6]]
    bridges = [_redirects(above) for above in device.parents if os.path.exists(above / "config")]
    return Slot(
        address,
        iommu=sysfs.text(device / "iommu_group/type") or None,
        acs_redirects=any(bridges) or (None if None in bridges else False),
        largest_bar=max(bars, default=None),
    )


def _redirects(bridge: Path) -> bool | None:
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) < _EXTENDED_CONFIG:  # other users get the first 64 bytes
        return None
    place = _EXTENDED_CONFIG
    for _ in range(_MOST_CAPABILITIES):
        if not _EXTENDED_CONFIG <= place <= len(config) - 8:
            break
        kind, link, _, control = struct.unpack_from("<4H", config, place)
        if kind == _ACS:
            return bool(control & _ACS_REDIRECTS)
        place = link >> 4
    return False

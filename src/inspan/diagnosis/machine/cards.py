"""The GPUs that the kernel knows, whatever the libraries make of them."""

import csv
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from inspan.diagnosis import targets
from inspan.diagnosis.machine import sysfs
from inspan.diagnosis.machine.pci import Slot, gpu_addresses, read_slot

_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_PCIE_LINK = 2
_NO_ATOMICS = 0b1100
_NO_PEER_DMA = 0b10000
_SMI_SECONDS = 10
_SMI_FIELDS = "name,pci.bus_id,compute_cap,memory.total"


class Closed(msgspec.Struct, frozen=True):
    """A device file that this process cannot open."""

    path: str
    reason: str
    exists: bool
    group: int | None = None  # its owner, if this process is not a member


class Card(msgspec.Struct, frozen=True):
    vendor: str
    name: str
    slot: Slot
    target: str | None = None  # the true one, whatever HSA_OVERRIDE_GFX_VERSION says
    memory: int | None = None  # on a processor's own GPU, with its share of main memory
    closed: Closed | None = None
    kfd_node: int | None = None
    has_atomics: bool | None = None
    allows_peers: bool | None = None
    has_carve_out: bool = False  # a processor's own GPU that keeps to memory set aside for it


def read_cards(root: Path, env: Mapping[str, str]) -> list[Card]:
    return [*read_amd_cards(root), *_nvidia_cards(root, env)]


def read_amd_cards(root: Path = Path("/")) -> list[Card]:
    nodes = {node: sysfs.properties(node / "properties") for node in _kfd_nodes(root)}
    cards = [_amd_card(root, node, of) for node, of in nodes.items() if of.get("simd_count")]
    return cards or _bare_cards(root, "AMD", "dev/kfd")


def _kfd_nodes(root: Path) -> list[Path]:
    return [node for node in sysfs.children(root / _KFD_NODES) if node.name.isdigit()]


def _amd_card(root: Path, node: Path, properties: dict[str, int]) -> Card:
    render = f"renderD{properties.get('drm_render_minor')}"
    device = root / "sys/class/drm" / render / "device"
    place = properties.get("location_id", 0)
    address = f"{properties.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0"
    version = properties.get("gfx_target_version")
    target = targets.gfx_of_kfd(version) if version else None
    memory = sysfs.number(device / "mem_info_vram_total")
    has_carve_out = False
    if memory and target and targets.is_integrated(target):
        main_memory = sysfs.number(device / "mem_info_gtt_total") or 0
        has_carve_out = memory >= main_memory  # the driver allocates from the larger
        memory += 0 if has_carve_out else main_memory
    links = [
        sysfs.properties(link / "properties")
        for kind in ("io_links", "p2p_links")
        for link in sysfs.children(node / kind)
    ]
    flags = [link.get("flags", 0) for link in links if link.get("type") == _PCIE_LINK]
    return Card(
        "AMD",
        sysfs.text(device / "product_name") or "AMD GPU",
        read_slot(root, address),
        target,
        memory,
        closed=_try_to_open(root, "dev/kfd") or _try_to_open(root, f"dev/dri/{render}"),
        kfd_node=int(node.name),
        has_atomics=not any(flag & _NO_ATOMICS for flag in flags) if flags else None,
        allows_peers=not any(flag & _NO_PEER_DMA for flag in flags) if flags else None,
        has_carve_out=has_carve_out,
    )


def _nvidia_cards(root: Path, env: Mapping[str, str]) -> list[Card]:
    """The driver's own tool is asked first: sysfs lacks targets, and lists the whole host's."""
    cards = []
    for name, address, capability, mebibytes in _ask_nvidia_smi(env):
        slot = read_slot(root, address[-12:].lower())
        digits = capability.replace(".", "")
        target = f"sm_{digits}" if digits.isdigit() else None
        memory = int(mebibytes) << 20 if mebibytes.isdigit() else None
        cards.append(Card("NVIDIA", name, slot, target, memory))
    return cards or _bare_cards(root, "NVIDIA", "dev/nvidiactl")


def _ask_nvidia_smi(env: Mapping[str, str]) -> list[list[str]]:
    tool = shutil.which("nvidia-smi", path=env.get("PATH", ""))
    if tool is None:
        return []
    command = [tool, f"--query-gpu={_SMI_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        # Not `subprocess.run`, which would wait without end for a process stuck in the driver.
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace"
        )
    except OSError:
        return []
    try:
        output, _ = process.communicate(timeout=_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return []
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == len(_SMI_FIELDS.split(","))]


def _bare_cards(root: Path, vendor: str, device_file: str) -> list[Card]:
    return [
        Card(vendor, f"{vendor} GPU", read_slot(root, at), closed=_try_to_open(root, device_file))
        for at in gpu_addresses(root, vendor)
    ]


def _try_to_open(root: Path, name: str) -> Closed | None:
    try:
        os.close(os.open(root / name, os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK))
    except OSError as error:
        exists = os.path.exists(root / name)
        group = os.stat(root / name).st_gid if exists else None
        is_member = group in (os.getegid(), *os.getgroups())
        return Closed(f"/{name}", error.strerror or "", exists, None if is_member else group)
    return None

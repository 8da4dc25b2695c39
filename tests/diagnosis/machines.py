"""Folders that hold what the kernel shows of a machine, in the kernel's own formats."""

import shutil
import struct
from pathlib import Path

from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.examination import judge
from inspan.diagnosis.machine.host import read_machine
from inspan.diagnosis.machine.libraries import read_library
from inspan.diagnosis.probe_messages import Gpu, TorchFacts

SAMPLES = Path(__file__).parent / "samples"
GIB = 1 << 30
PCIE, XGMI = 2, 11
ROCM = {"torch": "2.9.0a0+git1c57644", "hip": "7.0.5"}


def rocm_torch(*targets, **versions):
    gpus = tuple(Gpu("AMD GPU", target, 32 * GIB) for target in targets)
    return TorchFacts(ROCM | versions, "AMD", gpus, "" if gpus else "No HIP GPUs are available")


class Tree:
    def __init__(self, root):
        self.root = root
        self.libraries = []
        self._cards = 0
        self.write(
            "sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 16\nsimd_count 0"
        )
        for interface in ("lo", "eno1"):
            self.write(f"sys/class/net/{interface}/mtu", 1500)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        return path

    def pci_card(self, vendor, iommu="identity", acs=0, bar=32 * GIB):
        """Behind a bridge whose second extended capability is ACS."""
        self._cards += 1
        address = f"0000:{0x40 + self._cards:02x}:00.0"
        bridge = f"sys/devices/pci0000:00/0000:00:0{self._cards}.1"
        config = bytearray(4096)
        struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x2A0 << 20)
        struct.pack_into("<IHH", config, 0x2A0, 0x000D | 1 << 16, 0x5F, acs)
        self.write(f"{bridge}/config", bytes(config))
        device = f"{bridge}/{address}"
        self.write(f"{device}/vendor", vendor)
        self.write(f"{device}/class", "0x030000")
        self.write(f"{device}/iommu_group/type", iommu)
        unused = f"0x{0:016x} 0x{0:016x} 0x{0:016x}"
        used = f"0x{1 << 40:016x} 0x{(1 << 40) + bar - 1:016x} 0x000000000014220c"
        self.write(f"{device}/resource", "\n".join([used, *[unused] * 12]))
        link = self.root / "sys/bus/pci/devices" / address
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(self.root / device)

    def amd_card(self, version, link=PCIE, flags=1, vram=32 * GIB, gtt=0, passed_in=True, **slot):
        self.pci_card("0x1002", **slot)
        node, minor = f"sys/class/kfd/kfd/topology/nodes/{self._cards}", 127 + self._cards
        self.write(
            f"{node}/properties",
            f"cpu_cores_count 0\nsimd_count 128\ngfx_target_version {version}\n"
            f"location_id {(0x40 + self._cards) << 8}\ndomain 0\ndrm_render_minor {minor}",
        )
        self.write(f"{node}/io_links/0/properties", f"type {link}\nnode_to 0\nflags {flags}")
        self.write(f"sys/class/drm/renderD{minor}/device/mem_info_vram_total", vram)
        self.write(f"sys/class/drm/renderD{minor}/device/mem_info_gtt_total", gtt)
        self.write("sys/module/amdgpu/refcnt", 1)
        if passed_in:
            self.write("dev/kfd", "")
            self.write(f"dev/dri/renderD{minor}", "")

    def roce_port(self, memlock="unlimited"):
        port = "sys/class/infiniband/rocep1s0/ports/1"
        self.write(f"{port}/state", "4: ACTIVE")
        self.write(f"{port}/link_layer", "Ethernet")
        for index, gid in enumerate(("fe80::b696:91ff:feb2:1", "::ffff:c000:0201", "::")):
            self.write(f"{port}/gids/{index}", gid)
            self.write(f"{port}/gid_attrs/types/{index}", "RoCE v2")
            self.write(f"{port}/gid_attrs/ndevs/{index}", "eno1")
        self.write("dev/infiniband/uverbs0", "")
        self.write("proc/self/limits", f"Max locked memory   {memlock}   {memlock}   bytes")

    def library(self, name, sample):
        self.libraries.append(Path(shutil.copy(SAMPLES / sample, self.write(f"lib/{name}", ""))))

    def machine(self, **env):
        return read_machine(self.root, env)

    def notes(self, torch, probes=(), **env):
        libraries = [read_library(path) for path in self.libraries]
        return judge(self.machine(**env), torch, libraries, list(probes), Notes()).notes


def causes(findings):
    return [finding.cause.value for finding in findings]

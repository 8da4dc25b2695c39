"""What `doctor` concludes from a machine's files."""

import errno
import os

import pytest
from msgspec.structs import replace

from inspan.diagnosis.checks.code import check_versions
from inspan.diagnosis.checks.links import check_peers
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.probe_messages import Outcome, Probe, TorchFacts
from inspan.diagnosis.probing import ProbeResult
from tests.diagnosis.machines import GIB, XGMI, causes, rocm_torch

CPU_TORCH = TorchFacts({"torch": "2.13.0+cpu"}, None)
NO_CODE = Outcome("failed", "AcceleratorError: HIP error: invalid device function")


def test_a_machine_with_no_gpu_is_healthy(tree):
    assert tree.notes(CPU_TORCH) == Notes()


def test_strix_halo_whose_rccl_lacks_its_target(tree):
    tree.amd_card(110501, vram=GIB // 2, gtt=120 * GIB)
    tree.roce_port()
    tree.library("libtorch_hip.so", "generic.bin")
    tree.library("librccl.so.1", "compressed.bin")
    notes = tree.notes(rocm_torch("gfx1151"), NCCL_IB_GID_INDEX="1", NCCL_SOCKET_IFNAME="eno1")
    assert (causes(notes.findings), notes.advice) == (["gpu-arch-missing"], [])
    assert notes.findings[0].seen.startswith("RCCL has no code for gfx1151.")
    assert tree.machine().cards[0].memory == 120.5 * GIB


def test_two_mi210_behind_an_iommu_are_at_fault_once_a_copy_fails(tree):
    for _ in range(2):
        tree.amd_card(90010, iommu="DMA-FQ", acs=0b11101)
    tree.library("librccl.so.1", "instinct.bin")
    torch = rocm_torch("gfx90a", "gfx90a")
    env = {"HIP_VISIBLE_DEVICES": "0,1", "ROCR_VISIBLE_DEVICES": "0,1"}
    notes = tree.notes(torch, **env)
    assert (notes.findings, causes(notes.advice)) == ([], ["p2p-broken"])
    assert "IOMMU" in notes.advice[0].seen
    assert "ACS" in notes.advice[0].seen
    hung = ProbeResult(Probe("peer copy", (0, 1)), Outcome("failed", "It hung."))
    assert causes(tree.notes(torch, [hung], **env).findings) == ["p2p-broken"]


def test_a_hygon_card_that_torch_has_no_code_for(tree):
    tree.amd_card(90208)
    tree.library("libtorch_hip.so", "instinct.bin")
    probes = [ProbeResult(Probe("tensor", (0,)), NO_CODE)]
    notes = tree.notes(rocm_torch("gfx928"), probes, HSA_OVERRIDE_GFX_VERSION="9.2.8")
    assert set(causes(notes.findings)) == {"gpu-arch-missing"}
    assert all("gfx928" in finding.seen for finding in notes.findings)


def test_a_target_that_triton_lacks_is_named(tree):
    tree.amd_card(90208)
    failed = Outcome("failed", "RuntimeError: PassManager::run failed")
    notes = tree.notes(rocm_torch("gfx928"), [ProbeResult(Probe("Triton kernel", (0,)), failed)])
    assert causes(notes.findings) == ["triton-unusable"]
    assert "gfx928" in notes.findings[0].seen


@pytest.mark.parametrize(
    ("release", "env", "expected"),
    [
        ("70201", {}, ["collective-library-bug"]),
        ("70201", {"NCCL_PROTO": "Simple"}, []),
        ("70201", {"HIP_VISIBLE_DEVICES": "0"}, []),
        ("70101", {}, []),
    ],
)
def test_two_gfx1201_beside_a_ryzens_own_gpu(tree, release, env, expected):
    for version in (120001, 120001, 100306):
        tree.amd_card(version)
    tree.library(f"librccl.so.1.0.{release}", "compressed.bin")
    torch = rocm_torch("gfx1201", "gfx1201", "gfx1036", rccl="2.27.7")
    assert causes(tree.notes(torch, **env).findings) == expected


def test_eight_mi325x_are_healthy_without_cupy(tree):
    for _ in range(8):
        tree.amd_card(90402, link=XGMI)
    tree.library("librccl.so.1.0.60401", "instinct.bin")
    torch = rocm_torch(*["gfx942"] * 8)
    assert tree.notes(torch, CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7") == Notes()


def test_a_probe_that_passes_outranks_a_librarys_list(tree):
    tree.amd_card(110501)
    tree.library("libtorch_hip.so", "instinct.bin")
    assert causes(tree.notes(None).findings) == ["gpu-arch-missing"]
    passed = [ProbeResult(Probe("tensor", (0,)), Outcome("passed"))]
    assert tree.notes(rocm_torch("gfx1151"), passed).findings == []


@pytest.mark.parametrize(
    ("version", "env", "faults", "advice"),
    [
        (90010, {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, 1, 0),
        (90010, {"HSA_OVERRIDE_GFX_VERSION": "9.0.10"}, 0, 0),
        (90010, {"HSA_OVERRIDE_GFX_VERSION": "gfx90a"}, 1, 0),
        (
            90010,
            {"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "HSA_OVERRIDE_GFX_VERSION_1": "9.0.10"},
            0,
            0,
        ),
        (100301, {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, 0, 1),
    ],
)
def test_an_override(tree, version, env, faults, advice):
    tree.amd_card(version)
    notes = tree.notes(None, **env)
    assert causes(notes.findings) == ["gfx-override-wrong"] * faults
    assert causes(notes.advice) == ["gfx-override-wrong"] * advice


@pytest.mark.parametrize(
    ("rocr", "hip", "cuda", "is_fault"),
    [
        ("1", "1", None, True),
        ("1", None, "0,1", True),
        (None, "0", "1", True),
        (None, "0,0", None, True),
        (None, None, "2", True),
        ("1", "0", "0", False),
        ("GPU-3f2a", None, None, False),
        (None, None, "-1", False),
    ],
)
def test_visible_devices(tree, rocr, hip, cuda, is_fault):
    tree.amd_card(110000)
    tree.amd_card(110000)
    values = {"ROCR": rocr, "HIP": hip, "CUDA": cuda}
    env = {f"{name}_VISIBLE_DEVICES": value for name, value in values.items() if value}
    assert causes(tree.notes(None, **env).findings) == ["visible-devices-conflict"] * is_fault


@pytest.mark.parametrize(
    ("sample", "is_fault"), [("hostcall.bin", True), ("compressed.bin", False)]
)
def test_no_atomics_is_a_fault_only_with_an_rccl_that_needs_them(tree, sample, is_fault):
    tree.amd_card(110000)
    tree.amd_card(110000, flags=0b1101)
    tree.library("librccl.so.1", sample)
    notes = tree.notes(None)
    assert causes(notes.findings if is_fault else notes.advice) == ["pcie-atomics-missing"]
    assert len(notes.findings + notes.advice) == 1


def test_a_card_that_the_container_was_not_given(tree):
    tree.amd_card(110000, passed_in=False)
    (finding,) = tree.notes(rocm_torch()).findings
    assert finding.cause == "gpu-not-accessible"
    assert "/dev/kfd" in finding.seen
    assert tree.notes(CPU_TORCH).findings == []


def test_a_device_file_of_another_group(tree, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EACCES, "Permission denied")

    tree.amd_card(110000)
    owner = (tree.root / "dev/kfd").stat().st_gid
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "getegid", lambda: owner + 1)
        patch.setattr(os, "getgroups", list)
        (finding,) = tree.notes(rocm_torch()).findings
    assert f"--group-add {owner}" in finding.fix


def test_nvidia_cards_come_from_the_drivers_tool(tree):
    tree.pci_card("0x10de", bar=256 << 20)
    tree.pci_card("0x10de")  # another container's
    row = "NVIDIA GeForce RTX 2080 Ti, 00000000:41:00.0, 7.5, 11264"
    tree.write("bin/nvidia-smi", f"#!/bin/sh\necho '{row}'").chmod(0o755)
    tree.library("libnccl.so.2", "cuda.bin")
    (card,) = tree.machine(PATH=str(tree.root / "bin")).cards
    assert (card.target, card.memory, card.slot.largest_bar) == ("sm_75", 11 * GIB, 256 << 20)
    assert causes(tree.notes(None, PATH=str(tree.root / "bin")).findings) == ["gpu-arch-missing"]


@pytest.mark.parametrize(
    ("memlock", "env", "expected"),
    [
        (8 << 20, {}, ["memlock-limit"]),
        (8 << 20, {"NCCL_IB_DISABLE": "1"}, []),
        ("unlimited", {"NCCL_IB_GID_INDEX": "2"}, ["rdma-misconfigured"]),
        ("unlimited", {"NCCL_SOCKET_IFNAME": "eth0"}, ["wrong-interface"]),
        ("unlimited", {"NCCL_SOCKET_IFNAME": "=eno"}, ["wrong-interface"]),
        ("unlimited", {"GLOO_SOCKET_IFNAME": "eno"}, ["wrong-interface"]),
        ("unlimited", {"NCCL_SOCKET_IFNAME": "eth,eno"}, []),
        ("unlimited", {"NCCL_SOCKET_IFNAME": "^docker,lo"}, []),
    ],
)
def test_the_network(tree, memlock, env, expected):
    tree.amd_card(90402)
    tree.roce_port(memlock)
    assert causes(tree.notes(None, **env).findings) == expected


def test_a_containers_default_shm_is_too_small_for_two_cards(tree):
    tree.amd_card(90402)
    tree.amd_card(90402)
    machine, notes = replace(tree.machine(), shm_free=64 << 20), Notes()
    check_peers(machine, machine.cards, notes)
    assert causes(notes.findings) == ["shm-too-small"]


def test_nodes_with_different_collective_libraries(tree):
    def node(rccl, torch):
        return replace(tree.machine(), versions={"rccl": rccl, "torch": torch})

    notes = Notes()
    check_versions({"a": node("2.27.7", "2.9.1"), "b": node("2.26.6", "2.9.0")}, notes)
    assert causes(notes.findings) == causes(notes.advice) == ["version-skew"]
    assert "2.27.7 on a; 2.26.6 on b" in notes.findings[0].seen

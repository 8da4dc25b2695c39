"""What a worker says when it cannot use the machine's GPU."""

import pytest

from inspan.core.errors import InspanError
from inspan.diagnosis.probe_messages import TorchFacts
from inspan.diagnosis.startup import diagnosed, require_no_idle_gpu, require_recent_torch
from tests.diagnosis.machines import rocm_torch

CPU = TorchFacts({"torch": "2.13.0+cpu"}, None)
CUDA = TorchFacts(
    {"torch": "2.11.0+cu130"}, "NVIDIA", complaint="Found no NVIDIA driver on your system"
)


@pytest.mark.parametrize(
    ("torch", "env", "cause", "mention"),
    [
        (CPU, {}, "version-skew", "ROCm build"),
        (CUDA, {}, "version-skew", "is a CUDA build"),
        (rocm_torch(), {}, "gpu-not-accessible", "No HIP GPUs"),
        (rocm_torch(), {"HIP_VISIBLE_DEVICES": "1"}, "visible-devices-conflict", "only 1"),
        (rocm_torch(), {"HSA_OVERRIDE_GFX_VERSION": "9.0.6"}, "gfx-override-wrong", "gfx906"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_start(tree, torch, env, cause, mention):
    tree.amd_card(110000)
    with pytest.raises(InspanError, match=mention) as raised:
        require_no_idle_gpu(tree.machine(**env), torch, print)
    assert raised.value.cause == cause
    assert "CUDA_VISIBLE_DEVICES=-1" in raised.value.fix


def test_a_driver_that_is_too_old(tree):
    tree.pci_card("0x10de")
    tree.write("dev/nvidiactl", "")
    complaint = "The NVIDIA driver on your system is too old (found version 12040)."
    with pytest.raises(InspanError, match="driver-mismatch"):
        require_no_idle_gpu(
            tree.machine(), TorchFacts(CUDA.versions, "NVIDIA", (), complaint), print
        )


@pytest.mark.parametrize(
    ("version", "env", "notices"),
    [(None, {}, 0), (110000, {"CUDA_VISIBLE_DEVICES": "-1"}, 0), (110003, {}, 1)],
    ids=["no card", "a hidden card", "a laptop's own GPU"],
)
def test_the_cpu_may_serve(tree, version, env, notices):
    if version:
        tree.amd_card(version)
    said = []
    require_no_idle_gpu(tree.machine(**env), CPU, said.append)
    assert len(said) == notices


@pytest.mark.parametrize(
    ("env", "cause"),
    [({}, "gpu-arch-missing"), ({"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "gfx-override-wrong")],
)
def test_a_librarys_error_gets_its_cause(tree, env, cause):
    tree.amd_card(120001)
    raised = RuntimeError("HIP error: invalid device function\nFor debugging consider passing")
    error = diagnosed(raised, lambda: tree.machine(**env))
    assert error.cause == cause
    assert "gfx1201" in error.seen
    assert error.seen.endswith("invalid device function")


def test_an_unknown_error_stays_as_it_is():
    raised = KeyError("weight")
    assert diagnosed(raised) is raised


def test_a_vendors_prerelease_of_2_9_will_do_and_2_8_will_not():
    require_recent_torch("2.9.0a0+git1c57644")
    require_recent_torch("2.10.0")
    with pytest.raises(InspanError, match=r"2\.8\.0\+rocm6\.4 is too old"):
        require_recent_torch("2.8.0+rocm6.4")


def test_a_kernels_fault_keeps_its_traceback(capsys):
    error = diagnosed(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert error.cause == "gpu-memory-fault"
    assert "RuntimeError: CUDA error" in capsys.readouterr().err

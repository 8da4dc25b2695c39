"""Faults of the machine and the model, as `inspan serve` reports them."""

import subprocess
import types

import pytest
import torch
import triton
from safetensors.torch import save_file
from triton.backends.compiler import GPUTarget

from inspan.kernels import choice
from inspan.kernels.choice import choose_kernels
from inspan.kernels.suite import REFERENCE, TRITON
from tests.forkserver import inspan_command
from tests.serving import START_SECONDS, environment, write_tiny_model

NO_CODE = """
import sys
if "inspan.worker" in sys.orig_argv:
    import torch
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    torch.zeros = refuse
if "inspan.engine" in sys.orig_argv:  # the front's signal may come while it exits
    import atexit, signal
    atexit.register(lambda: signal.raise_signal(signal.SIGTERM))
"""


def failure_of(folder, *flags, **env):
    result = subprocess.run(
        [*inspan_command(), "serve", write_tiny_model(folder), "--port", "0", *flags],
        env=environment(XDG_STATE_HOME=str(folder), **env),
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert len(result.stderr.splitlines()) <= 15
    return result.stderr.partition("inspan: ")[2]


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build")
def test_a_card_that_torch_was_not_built_for(tree):
    tree.write("nvidia-smi", "#!/bin/sh\necho 'NVIDIA L4, 00000000:41:00.0, 8.9, 23034'").chmod(
        0o755
    )
    failure = failure_of(tree.root, "--load-format", "dummy", PATH=str(tree.root))
    assert failure.startswith("[version-skew]")
    assert "is a CPU build, so it cannot use this machine's NVIDIA L4 (sm_89)" in failure


def test_a_known_error_inside_the_worker(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_CODE)
    failure = failure_of(tmp_path, "--load-format", "dummy", PYTHONPATH=str(tmp_path))
    assert failure.startswith("[gpu-arch-missing]")


def test_an_old_torch(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.6.0a0+git8d4926e'")
    failure = failure_of(tmp_path, "--load-format", "dummy", PYTHONPATH=str(tmp_path))
    assert failure.startswith("[version-skew] PyTorch 2.6.0a0+git8d4926e is too old.")


@pytest.mark.parametrize("problem", ["cut short", "Git LFS pointer"])
def test_damaged_weights(tmp_path, problem):
    weights = tmp_path / "model.safetensors"
    save_file({"weight": torch.zeros(64)}, weights)
    cut, pointer = weights.read_bytes()[:-9], b"version https://git-lfs/spec/v1\n"
    weights.write_bytes(cut if problem == "cut short" else pointer)
    failure = failure_of(tmp_path)
    assert failure.startswith(f"[model-damaged] {weights}")
    assert problem in failure


@pytest.mark.parametrize(
    ("arch", "lanes", "kernels"),
    [("gfx928", 64, REFERENCE), ("gfx1030", 32, TRITON)],
    ids=["unknown to Triton", "known to Triton alone"],
)
def test_an_unfamiliar_target_is_tried_with_the_real_compiler(
    monkeypatch, tmp_path, arch, lanes, kernels
):
    card = types.SimpleNamespace(get_current_target=lambda: GPUTarget("hip", arch, lanes))
    monkeypatch.setattr(triton.runtime, "driver", types.SimpleNamespace(active=card))
    monkeypatch.setattr(choice, "tiles_file", lambda: tmp_path / "none")  # it asks the real card
    notices = []
    assert choose_kernels(torch.device("cuda"), notices.append) is kernels
    assert [arch in notice for notice in notices] == [True] * (kernels is REFERENCE)

"""Every kernel compiles for every supported card, and fits in its shared memory."""

import json
import os
import subprocess
import sys
import warnings

import pytest

pytest.importorskip("triton")

from tests.kernels.cross_compile import TARGETS, Usage, launched_kernels

SHARED_BYTES = {"hip": 64 * 1024, "cuda": 227 * 1024}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_fits(target, pytestconfig):
    compiler = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cross_compile", target, "--json"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert compiler.returncode == 0, compiler.stderr
    usages = [Usage(*json.loads(line)) for line in compiler.stdout.splitlines()]

    if spills := [str(usage) for usage in usages if usage.spilled_bytes]:
        warnings.warn("\n".join([f"registers spill on {target}:", *spills]), stacklevel=1)
    assert {usage.kernel for usage in usages} == launched_kernels()
    limit = SHARED_BYTES[TARGETS[target].backend]
    assert [str(usage) for usage in usages if usage.shared_bytes > limit] == []

"""Every variant of every kernel compiles for one card of each kind, and fits its shared memory."""

import json
import os
import subprocess
import sys
import warnings

import pytest

pytest.importorskip("triton")

from tests.kernels.cross_compile import TARGETS, Usage, launched_kernels

SHARED_BYTES = {"hip": 64 * 1024, "cuda": 227 * 1024}
ONE_OF_EACH_KIND = ["gfx942", "gfx1151", "sm_90"]  # CDNA, RDNA and Hopper have tiles of their own
WITHOUT_FP8_UNITS = ["gfx90a", "gfx1100", "gfx1151"]


def assert_compiles_and_fits(target, root, *flags):
    compiler = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cross_compile", target, "--json", *flags],
        cwd=root,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert compiler.returncode == 0, compiler.stderr
    usages = [Usage(*json.loads(line)) for line in compiler.stdout.splitlines()]

    if spills := [str(usage) for usage in usages if usage.spilled_bytes]:
        warnings.warn("\n".join([f"registers spill on {target}:", *spills]), stacklevel=1)
    unused = {"_round_to_fp8"} if target in WITHOUT_FP8_UNITS else set()
    assert {usage.kernel for usage in usages} == launched_kernels() - unused
    limit = SHARED_BYTES[TARGETS[target].backend]
    assert [str(usage) for usage in usages if usage.shared_bytes > limit] == []


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_every_variant_compiles_and_fits(target, pytestconfig):
    assert_compiles_and_fits(target, pytestconfig.rootpath)

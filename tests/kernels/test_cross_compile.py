"""`make test-kernels` does the same in full, and on other versions of Triton."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.kernels.cross_compile import Usage, faults_of

QUICK_MALLOC = "glibc.malloc.tcache_count=60000:glibc.malloc.mxfast=0"  # as in the Makefile


@pytest.mark.timeout(1200)
def test_every_kernel_compiles_and_fits(pytestconfig):
    compiler = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cross_compile", "--depth=quick", "--jobs=1"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "GLIBC_TUNABLES": QUICK_MALLOC},
        capture_output=True,
        text=True,
    )
    assert compiler.returncode == 0, compiler.stderr


@pytest.mark.parametrize(
    "usage",
    [
        Usage("_matvec", "weights in shared memory", 4096),
        Usage("_grouped_product", "too large a tile", 65537),
        Usage("_attend_to_piece", "bfloat16", 8192, 256, 24),
    ],
    ids=lambda usage: usage.case,
)
def test_a_fault_is_found(usage):
    assert len(list(faults_of("gfx1151", [usage], is_complete=False))) == 1

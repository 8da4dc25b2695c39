"""The other cards share their tiles with one that test_cross_compile.py compiles in full."""

import pytest

pytest.importorskip("triton")

from tests.kernels.cross_compile import TARGETS
from tests.kernels.test_cross_compile import ONE_OF_EACH_KIND, assert_compiles_and_fits


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in ONE_OF_EACH_KIND])
def test_every_kernel_and_all_fp8_code_compiles_and_fits(target, pytestconfig):
    assert_compiles_and_fits(target, pytestconfig.rootpath, "--brief")

"""Every test of a C kernel runs once for each vector width that this processor has."""

import os
import platform
import shutil

import pytest
import torch

from inspan.kernels.cpu.suite import c_kernels

COMPILER = os.environ.get("CC") or next(filter(shutil.which, ["cc", "gcc", "clang"]), None)
_TARGETS = {"native": ""}
if platform.machine() == "x86_64":
    _TARGETS["plain"] = "-march=x86-64"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        _TARGETS["avx2"] = "-march=haswell"


@pytest.fixture(scope="session")
def compiler():
    if COMPILER is None:
        pytest.skip("needs a C compiler")
    return COMPILER


@pytest.fixture(scope="session", params=_TARGETS)
def command(request, compiler):
    return f"{compiler} {_TARGETS[request.param]} -Wall -Wextra -Werror"


@pytest.fixture(scope="session")
def kernels(command):
    return _built(command, may_round=False)


@pytest.fixture(scope="session")
def rounding_kernels(command):
    return _built(command, may_round=True)


def _built(command, may_round):
    """With three threads, whatever the cores: shares are uneven, and helpers are often late."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", command)
        return c_kernels(threads=3, may_round=may_round)

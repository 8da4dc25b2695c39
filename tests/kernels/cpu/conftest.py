"""Every test of a C kernel runs once for each vector width that this processor has."""

import pytest
import torch

from inspan.kernels.cpu.suite import c_kernels
from tests.kernels.cpu.builds import COMPILER, commands

_COMMANDS = commands(has_avx512=torch.backends.cpu.get_cpu_capability() == "AVX512")


@pytest.fixture(scope="session")
def compiler():
    if COMPILER is None:
        pytest.skip("needs a C compiler")
    return COMPILER


@pytest.fixture(scope="session", params=_COMMANDS)
def command(request, compiler):
    return _COMMANDS[request.param]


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

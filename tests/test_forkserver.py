"""A forked worker must be told from a real one by nothing but its cost."""

import os
import signal

import psutil
import pytest

from inspan.core.ipc.process import Child
from inspan.core.protocol.messages import WorkerToEngine
from tests import forkserver


@pytest.fixture(autouse=True)
def _forking(pytestconfig):
    if pytestconfig.option.unaided:
        pytest.skip("nothing is forked")


def is_forked(child):
    return psutil.Process(child.pid).ppid() != os.getpid()


def test_a_worker_is_forked_and_its_end_is_known():
    killed, dismissed = (Child("inspan.worker", WorkerToEngine) for _ in range(2))
    assert is_forked(killed) and killed.pid in forkserver.forks_of(os.getpid())
    os.kill(killed.pid, signal.SIGTERM)
    assert killed.stop(60).startswith("was ended by signal 15")
    assert dismissed.stop(60) == "exited with status 0"
    assert not psutil.pid_exists(killed.pid) and not psutil.pid_exists(dismissed.pid)


@pytest.mark.parametrize("variable", ["PYTHONPATH", "OMP_NUM_THREADS"])
def test_a_variable_that_a_fork_would_miss_gets_a_real_start(variable):
    child = Child("inspan.worker", WorkerToEngine, {variable: "77"})
    assert not is_forked(child)
    child.stop(0)

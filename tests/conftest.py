"""Without a GPU, Triton kernels run in Triton's interpreter, which must be chosen before import."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its idle threads would spin on the cores that other tests need


@pytest.fixture(scope="session", autouse=True)
def _incidents_stay_out_of_the_users_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a deadline, hence one more than the cores. A server takes a whole GPU."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)) + 1, 8)

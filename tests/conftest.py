"""Without a GPU, Triton kernels run in Triton's interpreter, which must be chosen before import."""

import gc
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its idle threads would spin on the cores that other tests need

# These start first, so that no core is left alone with one of them at the end.
LONGEST_FILES = [
    "kernels/test_cross_compile.py",
    "recovery/test_one_rank.py",
    "recovery/test_several_ranks.py",
    "parity/test_ranks.py",
    "parity/test_dense_families.py",
    "kernels/test_cross_compile_briefly.py",
    "engine/test_ladder.py",
    "parity/test_images.py",
    "kernels/test_decoder.py",
    "kernels/test_attention.py",
    "parity/test_real_weights.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have most tests


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or the garbage collector would walk all of torch and transformers again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session", autouse=True)
def _incidents_stay_out_of_the_users_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a deadline, hence one more than the cores. A server takes a whole GPU."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)) + 1, 8)

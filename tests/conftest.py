"""Without a GPU, Triton kernels run in Triton's interpreter, which must be chosen before import."""

import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

import pytest

from tests import forkserver


def _has_gpu():
    """Many tests need no torch, so it is imported only where a driver shows a device."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg")):
        return False
    import torch

    return torch.cuda.is_available()


HAS_GPU = _has_gpu()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# In each of hundreds of processes, NumPy's threads would spin for a while after its import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# These start first, so that no core is left alone with one of them at the end.
LONGEST_FILES = [
    "kernels/test_cross_compile.py",
    "recovery/test_one_rank.py",
    "recovery/test_several_ranks.py",
    "cluster/test_serving.py",
    "cluster/test_launcher.py",
    "cluster/test_doctor.py",
    "parity/test_images.py",
    "kernels/cpu/test_attention.py",
    "parity/test_ranks.py",
    "parity/test_real_weights.py",
    "parity/test_dense_families.py",
    "server/test_fuzzing.py",
    "server/test_page.py",
    "engine/test_ladder.py",
    "kernels/test_decoder.py",
]


def pytest_addoption(parser):
    parser.addoption("--unaided", action="store_true", help="fork no workers: start each afresh")
    parser.addoption("--from-spares", action="store_true", help="each LLM serves from its spare")


def pytest_configure(config):
    # Under nohup or `&`, the commands that tests send these to would ignore them too.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if not config.option.unaided:
        forkserver.install()
    if config.option.from_spares:
        from tests.recovery.support import serve_from_spares

        serve_from_spares()
    config.option.loadscopereorder = False  # xdist would start with the files that have most tests


class _Folder(pytest.Package):
    def setup(self):
        """There is no __init__.py to import."""


def pytest_collect_directory(path, parent):
    """Outside a package, a package's fixture lasts the whole run, and an idle Ray is not cheap."""
    if path == Path(__file__).parent / "cluster":
        return _Folder.from_parent(parent, path=path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or the garbage collector would walk all of torch and transformers again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        if torch := sys.modules.get("torch"):
            # Its idle threads would spin on cores that other tests need.
            torch.set_num_threads(2 if HAS_GPU else 1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if HAS_GPU:
        return  # scripts/run_gpu_tests.py has an order of its own
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session", autouse=True)
def _incidents_stay_out_of_the_users_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _unaided_where_marked(request):
    is_marked = request.node.get_closest_marker("unaided")
    with forkserver.unaided() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=HAS_GPU)
def _card_is_left_to_the_others():
    yield
    sys.modules["torch"].cuda.empty_cache()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a deadline, hence one more than the cores. A server takes a whole GPU."""
    return 0 if HAS_GPU else min(len(os.sched_getaffinity(0)) + 1, 8)

import pytest

from tests.scripted_model import write_scripted_model
from tests.server.scripts import SCRIPTS
from tests.serving import MODEL, serving, write_tiny_model
from tests.templates import source


@pytest.fixture(scope="session")
def server():
    """float32, so that greedy text does not depend on what a request is batched with."""
    with serving(MODEL, "--dtype", "float32", "--max-model-len", 256) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"), top_k=1, max_new_tokens=5)
    flags = ["--load-format", "dummy", "--dtype", "float32", "--served-model-name", "tiny", "alias"]
    with serving(folder, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Qwen3's template, and no flag for tools or reasoning."""
    folder = tmp_path_factory.mktemp("qwen")
    write_scripted_model(folder, source("qwen3"), SCRIPTS, plain=["<think>", "</think>"])
    with serving(folder, "--dtype", "float32", "--served-model-name", MODEL) as running:
        yield running

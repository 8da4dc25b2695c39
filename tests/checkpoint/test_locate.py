"""Folders and hub names, through the hub's real client, while the hub works and while it fails."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_api, scan_cache_dir
from tokenizers import Tokenizer
from tokenizers.models import BPE

from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.weight_files import INDEX_FILE
from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.front.model.served_model import open_model
from tests.checkpoint.gguf_files import save_model
from tests.checkpoint.mock_hub import COMMIT, REPO, mock_hub
from tests.serving import free_port

NEWER = "d1" * 20


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = save_model("qwen3", tmp_path_factory.mktemp("hf"))
    Tokenizer(BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def hub(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_hub(dict(published), tmp_path / "cache") as hub:
        yield hub


def start(**settings):
    notes = []
    return open_model(Settings(model=REPO, **settings), notes.append), notes


def index_of(*files):
    return json.dumps({"weight_map": {file: file for file in files}}).encode()


def test_a_folder_is_used_as_it_is(tmp_path, hub):
    (tmp_path / REPO).mkdir(parents=True)
    folder = locate(REPO, None)
    fetch_weights(REPO, folder)
    assert (folder, hub.sent) == ((tmp_path / REPO).resolve(), [])
    with pytest.raises(InspanError, match=r"bad-setting.*--revision"):
        locate(REPO, "main")


@pytest.mark.parametrize(
    "model", ["./typo", "/no/such", "a/b/c", "~no-such-user/m", "file", "", "./" + "x" * 300]
)
def test_what_can_only_be_a_path_never_goes_to_the_hub(tmp_path, model):
    (tmp_path / "file").touch()
    with pytest.raises(InspanError, match=r"model-not-found.*folder") as refusal:
        locate(model, None)
    assert "hub" not in refusal.value.seen


@pytest.mark.parametrize("failing", [{}, {"^/api/": 404}, {"^/api/": 500}])
def test_files_come_by_name_even_if_the_hub_lists_none(hub, failing):
    hub.failing = failing
    model, notes = start()
    assert (model.folder.name, notes) == (COMMIT, [])
    assert model.tokenizer
    assert hub.sent[-1] == "model.safetensors"


def test_weights_come_from_the_commit_of_the_config_into_the_chosen_folder(tmp_path, hub):
    hub.files |= {INDEX_FILE: index_of("1.safetensors"), "1.safetensors": b"1"}
    folder = locate(REPO, "v2", "chosen")
    assert not any(name.endswith(".safetensors") for name in hub.sent)
    fetch_weights(REPO, folder)
    assert (folder / "1.safetensors").exists()
    report = scan_cache_dir(tmp_path / "chosen")
    assert not report.warnings
    assert [repo.refs["v2"].snapshot_path for repo in report.repos] == [folder]
    hub.commit = NEWER
    (folder / "1.safetensors").unlink()
    with pytest.raises(InspanError, match=r"1\.safetensors of org/model"):
        fetch_weights(REPO, folder)


@pytest.mark.parametrize(
    "offered, fetched",
    [
        (["model.safetensors", "pytorch_model.bin"], {"model.safetensors"}),
        (["pytorch_model.bin"], {"pytorch_model.bin"}),
        ([INDEX_FILE, "pytorch_model.bin"], {INDEX_FILE, "pytorch_model.bin"}),
        (["pytorch_model.bin.index.json", "1.bin"], {"pytorch_model.bin.index.json", "1.bin"}),
    ],
)
def test_pickled_weights_are_fetched_only_where_there_are_no_others(hub, offered, fetched):
    hub.files.clear()
    hub.files |= dict.fromkeys(["config.json", *offered], index_of("1.bin"))
    folder = locate(REPO, None)
    fetch_weights(REPO, folder)
    assert {path.name for path in folder.iterdir()} == {"config.json", *fetched}


@pytest.mark.parametrize(
    ("status", "words"),
    [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "spelling"), (503, "hub-unreachable")],
)
def test_a_failing_hub_is_named_unless_a_whole_copy_is_cached(hub, status, words):
    hub.failing = {"": status}
    with pytest.raises(InspanError, match=words):
        start()
    hub.failing = {}
    start()
    hub.failing = {"": status}
    model, (note,) = start()
    assert model.tokenizer
    assert "cached copy" in note and f"HTTP {status}" in note and "\n" not in note


@pytest.mark.parametrize("lost", ["tokenizer.json", "model.safetensors"])
def test_an_older_whole_copy_serves_when_a_new_commit_does_not_arrive(hub, lost):
    start()
    hub.commit, hub.failing = NEWER, {lost: 404}
    model, (note,) = start()
    assert model.folder.name == COMMIT and COMMIT[:7] in note
    hub.failing = {"": 500}
    assert start()[0].folder.name == COMMIT
    with pytest.raises(InspanError, match="HTTP 500"):
        start(revision="other")
    hub.failing = {}
    assert start()[0].folder.name == NEWER


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_partial_copy_never_passes_for_a_whole_one(hub, published, monkeypatch, is_offline):
    folder = start()[0].folder
    hub.failing = {"": 500}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    for name in published:
        (folder / name).rename(folder / "aside")
        with pytest.raises(InspanError, match=r"cached copy has no"):
            start()
        (folder / "aside").rename(folder / name)
    assert len(start()[1]) == (not is_offline)


def test_a_cache_that_another_program_filled_serves_if_it_has_a_tokenizer(hub):
    folder = start()[0].folder
    shutil.rmtree(folder.parents[1] / "inspan-listings-v1")
    hub.failing = {"": 500}
    assert start()[0].tokenizer
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InspanError, match="cached copy has no tokenizer"):
        start()
    assert start(skip_tokenizer_init=True)[0].folder == folder


def test_a_hub_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(hf_api.api, "endpoint", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(InspanError, match="hub-unreachable"):
        start()


@pytest.mark.parametrize("failing", [{}, {"^/api/": 404}])
def test_the_files_of_sentence_transformers_modules_come_too(hub, failing):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3": "Normalize"}
    modules = [{"path": at, "type": f"sentence_transformers.{kind}"} for at, kind in kinds.items()]
    hub.failing = failing
    hub.files |= {
        "modules.json": json.dumps(modules).encode(),
        "1_Pooling/config.json": b'{"pooling_mode": "lasttoken"}',
        "2_Dense/config.json": b'{"out_features": 5}',
        "2_Dense/pytorch_model.bin": b"weights",
    }
    model, _ = start()
    assert (model.spec.pooling.width, model.spec.pooling.activation) == (5, "normalise")
    assert (model.folder / "2_Dense/pytorch_model.bin").read_bytes() == b"weights"

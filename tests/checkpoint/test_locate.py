import json
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest

from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.weight_files import INDEX_FILE
from inspan.core.errors import InspanError


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """Stands in for the hub's client, in an empty working folder."""
    (tmp_path / "commit").mkdir()
    (tmp_path / "commit/config.json").touch()
    monkeypatch.chdir(tmp_path)
    stand_in = Mock(return_value=str(tmp_path / "commit"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", stand_in)
    return stand_in


def test_a_folder_is_used_as_it_is(tmp_path, download):
    folder = locate("commit", None)
    fetch_weights("commit", folder)
    assert folder == (tmp_path / "commit").resolve()
    download.assert_not_called()


def test_a_revision_of_a_folder_is_refused():
    with pytest.raises(InspanError, match=r"bad-setting.*--revision"):
        locate("commit", "main")


@pytest.mark.parametrize(
    "model", ["./typo", "/no/such", "a/b/c", "~no-such-user/m", "file", "", "./" + "x" * 300]
)
def test_what_can_only_be_a_path_never_goes_to_the_hub(tmp_path, download, model):
    (tmp_path / "file").touch()
    with pytest.raises(InspanError, match=r"model-not-found.*folder"):
        locate(model, None)
    download.assert_not_called()


def test_only_missing_weights_are_fetched_and_from_the_commit_of_the_config(download):
    folder = locate("org/model", "v2")
    assert download.call_args.kwargs["revision"] == "v2"
    assert not any(f.endswith(".safetensors") for f in download.call_args.kwargs["allow_patterns"])
    weight_map = {"a": "1.safetensors", "b": "2.safetensors"}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "1.safetensors").touch()
    fetch_weights("org/model", folder)
    asked = download.call_args.kwargs
    assert (asked["revision"], asked["allow_patterns"]) == ("commit", ["2.safetensors"])
    assert asked["tqdm_class"] is None  # the client's own bars


def test_both_downloads_go_to_the_chosen_folder(tmp_path, download):
    fetch_weights("org/model", locate("org/model", None, "cache"), "cache")
    caches = [call.kwargs["cache_dir"] for call in download.call_args_list]
    assert caches == [str(tmp_path / "cache")] * 3


@pytest.mark.parametrize(
    "offered, fetched",
    [
        (["model.safetensors", "pytorch_model.bin"], {"model.safetensors"}),
        (["pytorch_model.bin"], {"pytorch_model.bin"}),
        (["pytorch_model.bin.index.json", "1.bin"], {"pytorch_model.bin.index.json", "1.bin"}),
    ],
)
def test_pickled_weights_are_fetched_only_where_there_are_no_others(download, offered, fetched):
    folder = locate("org/model", None)

    def hub(*_, allow_patterns, **__):
        for name in set(allow_patterns) & set(offered):
            (folder / name).write_text(json.dumps({"weight_map": {"a": "1.bin"}}))
        return folder

    download.side_effect = hub
    fetch_weights("org/model", folder)
    assert {path.name for path in folder.iterdir()} == {"config.json", *fetched}


@pytest.mark.parametrize(
    ("status", "words"), [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "spelling"), (503, "network")]
)
def test_the_status_behind_a_failed_download_picks_the_fix(download, status, words):
    refusal = OSError("refused")
    refusal.response = SimpleNamespace(status_code=status)
    download.side_effect = OSError("Check your connection")
    download.side_effect.__cause__ = refusal
    with pytest.raises(InspanError, match=words):
        locate("org/model", None)

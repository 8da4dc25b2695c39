"""Finding and comparing a model in each layout, with two folders standing for two machines."""

import shutil

import pytest

from inspan.checkpoint.locate import is_from_hub, locate_checkpoint
from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.engine.cluster.copies import describe_model, differences, find_model

SPLIT = ["tiny-Q4_0-00001-of-00002.gguf", "tiny-Q4_0-00002-of-00002.gguf"]
# What follows the folder in the model's name, and the files, with the weights last.
LAYOUTS = {
    "transformers": ("", ["config.json", "model.safetensors"]),
    "mistral": ("", ["params.json", "consolidated.safetensors"]),
    "gguf file": ("/tiny.gguf", ["tiny.gguf"]),
    "gguf set": (f"/{SPLIT[1]}", SPLIT),
    "gguf type": (":Q4_0", SPLIT),
}
COMMIT = "a" * 40


def write(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).write_text("{}")
    return folder


@pytest.mark.parametrize(("ending", "names"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_copy_in_another_home_is_found_and_compared(tmp_path, monkeypatch, ending, names):
    settings = Settings(model=f"~/model{ending}")
    write(tmp_path / "near/model", names)
    far = write(tmp_path / "far/model", names)
    monkeypatch.setenv("HOME", str(tmp_path / "near"))
    path = locate_checkpoint(settings)
    assert not is_from_hub(settings.model) and find_model(settings, path, False) == path
    ours = describe_model(settings, path)
    assert sorted(ours) == sorted(names)

    shutil.rmtree(tmp_path / "near")
    with pytest.raises(InspanError, match="model-not-found"):
        find_model(settings, path, False)
    monkeypatch.setenv("HOME", str(tmp_path / "far"))
    copy = find_model(settings, path, False)

    def compare():
        return differences({"near": ours, "far": describe_model(settings, copy)})

    assert compare() == ""
    (far / names[-1]).write_text("[]")
    assert compare().startswith(f"{names[-1]} is 2 bytes")
    (far / names[-1]).unlink()
    assert "missing on far" in compare()


@pytest.mark.parametrize(
    ("model", "within", "names"),
    [
        ("some/model", "params.json", LAYOUTS["mistral"][1]),
        ("some/model:Q4_0", SPLIT[0], SPLIT),
        (f"some/model/{SPLIT[0]}", SPLIT[0], SPLIT),
    ],
)
def test_a_hub_model_is_found_in_a_machines_own_cache(tmp_path, monkeypatch, model, within, names):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    own = write(tmp_path / "models--some--model/snapshots" / COMMIT, names)
    theirs = tmp_path / "elsewhere/snapshots" / COMMIT / within
    settings = Settings(model=model, download_dir=str(tmp_path))
    assert find_model(settings, theirs, True) == own / within

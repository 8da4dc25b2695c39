"""Hub names of GGUF files and of Mistral's layout, through the hub's real client."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from inspan.checkpoint.gguf.sets import pick
from inspan.checkpoint.locate import fetch_copy
from inspan.cli.doctor.model import check_model
from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes
from tests.checkpoint.gguf_files import convert, opened, save_model
from tests.checkpoint.mistral_files import TEXT_PARAMS, write_native, write_tekken
from tests.checkpoint.mock_hub import COMMIT, REPO, mock_hub

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    saved, ggufs = save_model("qwen3", tmp_path_factory.mktemp("hf")), tmp_path_factory.mktemp("g")
    (ggufs / "Q8_0").mkdir()
    convert(saved, ggufs / "Q8_0/m-Q8_0.gguf", dtype="Q8_0", split_max_tensors=20)
    convert(saved, ggufs / "m[v2]-F16.gguf", dtype="F16")
    (ggufs / "mmproj-F16.gguf").touch()
    write_tekken(write_native(saved, saved, TEXT_PARAMS, shards=2), 7)
    return {
        name: {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}
        for name, top in (("gguf", ggufs), ("mistral", saved))
    }


@pytest.fixture
def hub(repositories, tmp_path):
    """Call it with what the repository holds. It returns the names that get downloaded."""
    files = {}
    with mock_hub(files, tmp_path / "cache") as mock:

        def publish(kind, without=()):
            files.update({n: data for n, data in repositories[kind].items() if n not in without})
            return mock.sent

        yield publish


@pytest.mark.parametrize(
    "name, without, files",
    [
        (f"{REPO}:q8_0", (), SPLIT),
        (f"{REPO}:F16", (), ["m[v2]-F16.gguf"]),
        (f"{REPO}/{SPLIT[1]}", (), SPLIT),
        (REPO, SPLIT, ["m[v2]-F16.gguf"]),
    ],
)
def test_only_the_named_model_is_downloaded_and_then_works_offline(
    hub, monkeypatch, name, without, files
):
    sent = hub("gguf", without)
    path = opened(name).folder
    assert sorted(sent) == files
    assert str(path).endswith(f"{COMMIT}/{files[0]}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(name).folder == path
    assert check_model(name, Notes()).weights > 1e6


@pytest.mark.parametrize(
    "name, words",
    [
        (f"{REPO}:Q4_K_M", r"no GGUF model called Q4_K_M(.|\n)*m-Q8_0-00001"),
        (REPO, r"several GGUF models(.|\n)*org/model:Q4_K_M"),
        ("org/typo:Q8_0", "HTTP 404"),
    ],
)
def test_a_name_that_picks_no_single_model(hub, name, words):
    sent = hub("gguf")
    with pytest.raises(InspanError, match=words):
        opened(name)
    assert not sent


def test_a_gguf_model_is_refused_from_its_header(hub, repositories, monkeypatch):
    name = "m[v2]-F16.gguf"
    other = repositories["gguf"][name].replace(b"qwen3", b"mamba")
    monkeypatch.setitem(repositories["gguf"], name, other)
    sent, notes = hub("gguf"), Notes()
    with pytest.raises(InspanError, match="architecture 'mamba'"):
        opened(f"{REPO}:F16")
    with pytest.raises(InspanError, match="at most 32768"):
        opened(f"{REPO}:Q8_0", max_model_len=40000)
    check_model(f"{REPO}:F16", notes)
    assert "'mamba'" in str(notes.findings)
    assert not sent


def test_a_header_names_the_file_on_the_hub(hub, repositories, monkeypatch):
    monkeypatch.setitem(repositories["gguf"], SPLIT[1], repositories["gguf"][SPLIT[1]][:-100])
    sent = hub("gguf")
    with pytest.raises(InspanError, match=f" {REPO}/{SPLIT[1]} is cut short"):
        opened(f"{REPO}:Q8_0")
    assert not sent


def test_picking_among_a_repositorys_usual_files():
    names = ["M-UD-Q4_K_M.gguf", "M-Q4_K_M.gguf", "M-Q4_K_M-00001-of-00002.gguf", "M-BF16.gguf"]
    names += ["M.IQ4_XS.gguf", "mmproj-F16.gguf", "A-Q8_0.gguf", "B-Q8_0.gguf"]
    assert pick(names, "Q4_K_M", "r") == "M-Q4_K_M.gguf"
    assert pick(names, "UD-Q4_K_M", "r") == "M-UD-Q4_K_M.gguf"
    assert pick(names, "iq4_xs", "r") == "M.IQ4_XS.gguf"
    for wanted, words in (("F16", "no GGUF"), ("Q4_XS", "no GGUF"), ("Q8_0", "several")):
        with pytest.raises(InspanError, match=words):
            pick(names, wanted, "r")


def test_only_one_layouts_weights_are_downloaded(hub):
    sent = hub("mistral")
    assert opened(REPO, load_format="mistral").folder.name == "params.json"
    assert opened(REPO).folder.name == "params.json"  # since those are the weights that are here
    assert sum(name.startswith("consolidated-") for name in sent) == 2
    assert "model.safetensors" not in sent


@pytest.mark.parametrize("kind, within", [("gguf", SPLIT[0]), ("mistral", "params.json")])
def test_another_machine_fetches_the_same_files(hub, kind, within):
    hub(kind)
    name = f"{REPO}:Q8_0" if kind == "gguf" else REPO
    own = fetch_copy(Settings(model=name), Path("/theirs/snapshots", COMMIT, within))
    assert str(own).endswith(within)
    assert opened(own.parent).folder == own


def test_doctor_downloads_nothing(hub, repositories):
    sent, notes = hub("gguf"), Notes()
    facts = check_model(f"{REPO}:Q8_0", notes)
    assert facts.runs == "native"
    assert facts.weights == sum(len(repositories["gguf"][name]) for name in SPLIT)
    assert (sent, notes.findings, len(notes.unchecked)) == ([], [], 1)
    check_model(f"{REPO}:Q2_K", notes)
    assert "no GGUF model called Q2_K" in str(notes.findings)

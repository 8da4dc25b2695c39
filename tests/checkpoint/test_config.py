import json

import pytest

from inspan.checkpoint.config import (
    Config,
    GenerationDefaults,
    Positive,
    Size,
    read_generation_defaults,
)
from inspan.core.errors import InspanError


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is not valid JSON"),
        (b'{"hidden_size": 6', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[1]", "does not hold a JSON object"),
        (b'{"name": "\xe9"}', "is not Unicode text"),
        (b"version https://git-lfs.example/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=["empty", "cut short", "deep", "list", "latin-1", "pointer"],
)
def test_a_damaged_config_is_named(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InspanError, match=rf"model-damaged.*config\.json {words}"):
        Config.of_model(tmp_path)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(InspanError, match=r"model-not-found.*config\.json"):
        Config.of_model(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes('{\r\n"name": "é"}'.encode(encoding))
    assert Config.of_model(tmp_path).get("name", str) == "é"


@pytest.mark.parametrize(
    ("value", "value_type"),
    [
        ("64", Size),
        (0, Size),
        (True, Size),
        (10**30, Size),
        (float("nan"), Positive),
        (float("inf"), Positive),
    ],
)
def test_a_bad_value_is_named_by_its_key(tmp_path, value, value_type):
    with pytest.raises(InspanError, match="has a bad 'width'"):
        Config(tmp_path, {"width": value}).get("width", value_type, 1)


def test_null_counts_as_absent(tmp_path):
    config = Config(tmp_path, {"width": None})
    assert config.get("width", Size, 7) == 7
    with pytest.raises(InspanError, match="has no 'width'"):
        config.get("width", Size)


def generation_defaults(folder, values):
    if values is not None:
        (folder / "generation_config.json").write_text(json.dumps(values))
    model = Config(folder / "config.json", {"eos_token_id": 2})
    return read_generation_defaults(model, Config.of_generation(folder))


def test_without_a_generation_config_only_the_end_token_is_set(tmp_path):
    assert generation_defaults(tmp_path, None) == GenerationDefaults(eos_tokens=frozenset({2}))


def test_generation_defaults_are_read_and_end_tokens_joined(tmp_path):
    values = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    values |= {"repetition_penalty": 1.1, "max_new_tokens": 9}
    expected = GenerationDefaults(**values, eos_tokens=frozenset({2, 3, 4}))
    assert generation_defaults(tmp_path, {**values, "eos_token_id": [3, 4]}) == expected


def test_a_bad_generation_default_names_its_own_file(tmp_path):
    with pytest.raises(InspanError, match=r"generation_config\.json has a bad 'top_p'"):
        generation_defaults(tmp_path, {"top_p": 95})

"""GPT-2's own two files, against transformers' reading of them."""

import json
import shutil

import pytest
import transformers

from inspan.checkpoint.locate import locate
from inspan.core.errors import InspanError
from inspan.text.tokenizer import Tokenizer

TEXT = "Hello,  wörld!\n\n 你好 it's 1234</s> and<|endoftext|> 🙂"
LIKE_OPT = {
    "add_bos_token": True,
    "bos_token": {"content": "</s>", "__type": "AddedToken"},
    "eos_token": "</s>",
    "unk_token": "</s>",
}


def write_tokenizer(folder, config):
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(locate("openai-community/gpt2", None) / name, folder / name)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("config", [{}, LIKE_OPT, {"add_prefix_space": True}])
def test_tokens_are_those_of_transformers(tmp_path, config):
    write_tokenizer(tmp_path, config)
    ours, theirs = Tokenizer(tmp_path), transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    tokens = ours.encode(TEXT)
    assert tokens == theirs.encode(TEXT)
    assert (tokens[0] == theirs.bos_token_id) == (config is LIKE_OPT)
    assert ours.decode(tokens) == theirs.decode(tokens)


def test_files_saved_on_windows(tmp_path):
    write_tokenizer(tmp_path, {})
    expected = Tokenizer(tmp_path).encode(TEXT)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Tokenizer(tmp_path).encode(TEXT) == expected


def test_a_class_that_splits_text_otherwise_is_refused(tmp_path):
    write_tokenizer(tmp_path, {"tokenizer_class": "Qwen2Tokenizer"})
    with pytest.raises(InspanError, match="Qwen2Tokenizer needs"):
        Tokenizer(tmp_path)

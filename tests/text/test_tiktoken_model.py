"""Kimi's tiktoken.model, against tiktoken."""

import base64
import json

import pytest
import tiktoken
from hypothesis import example, given, settings

from inspan.core.errors import InspanError
from inspan.text.tiktoken_model import KIMI_WORDS, TIKTOKEN_FILE
from inspan.text.tokenizer import Tokenizer
from tests.checkpoint.mistral_files import TEKKEN
from tests.text.samples import texts

SIZE = 20_000
NAMED = {"[BOS]": SIZE, "[EOS]": SIZE + 1, "<think>": SIZE + 22}


@pytest.fixture(scope="module")
def lines():
    """A real vocabulary's first tokens."""
    vocab = json.loads(TEKKEN.read_text())["vocab"][:SIZE]
    return [f"{token['token_bytes']} {token['rank']}" for token in vocab]


def written(folder, lines, kind="TikTokenTokenizer"):
    (folder / TIKTOKEN_FILE).write_bytes("\r\n".join([*lines, ""]).encode())
    added = {id: {"content": text, "special": text != "<think>"} for text, id in NAMED.items()}
    config = {"tokenizer_class": kind, "eos_token": "[EOS]", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_the_ids_are_tiktokens(lines, tmp_path):
    ours = Tokenizer(written(tmp_path, lines))
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    special = NAMED | {f"<|reserved_token_{SIZE + 255}|>": SIZE + 255}
    theirs = tiktoken.Encoding(
        "", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=special
    )
    assert ours.eos_token == NAMED["[EOS]"] and NAMED["<think>"] not in ours.special_tokens
    assert ours.files == [tmp_path / TIKTOKEN_FILE]

    @settings(max_examples=100, deadline=None, derandomize=True)
    @given(texts)
    @example("我们的GPU很快, I'M sure 12345 camelCase中文  \n\n" + " x".join(special))
    def check(text):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text

    check()


@pytest.mark.parametrize(
    "change, kind, words",
    [
        (lambda lines: lines[:9] + lines[10:], "TikTokenTokenizer", "each rank"),
        (lambda lines: ["<html> <body>"], "TikTokenTokenizer", "each rank"),
        (lambda lines: lines[:900], "TikTokenTokenizer", "has 900 tokens"),
        (lambda lines: lines, "OtherTokenizer", "only for Kimi"),
    ],
)
def test_a_file_that_would_give_wrong_ids_is_refused(lines, change, kind, words, tmp_path):
    with pytest.raises(InspanError, match=words):
        Tokenizer(written(tmp_path, change(lines), kind))

"""Token by token, the text equals what the tokenizers library makes of the whole."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from inspan.text.detokenizer import Detokenizer
from inspan.text.tokenizer import Tokenizer
from tests.serving import model_folder

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
# The first few hundred ids are the special tokens and the single bytes; the last are unassigned.
any_tokens = st.lists(st.integers(0, 300) | st.integers(0, 49_200), max_size=20)
any_text = st.text(st.sampled_from("ab é你😀") | st.characters(codec="utf-8"), max_size=20)


def both(folder):
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def byte_level():
    return both(model_folder())


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """The SentencePiece kind, as Llama 2 and Mistral have."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    pieces.append("▁▁")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("▁", "▁"), ("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    made.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])  # as Gemma has
    folder = tmp_path_factory.mktemp("tokenizer")
    made.save(str(folder / "tokenizer.json"))
    return both(folder)


def pieces_of(tokenizer, tokens, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return [*map(detokenizer.push, tokens), detokenizer.finish()]


@quick
@given(tokens=any_tokens, skip=st.booleans())
def test_any_tokens(byte_level, tokens, skip):
    ours, theirs = byte_level
    assert "".join(pieces_of(ours, tokens, skip)) == theirs.decode(tokens, skip)


@quick
@given(text=any_text)
def test_a_continuation_keeps_its_first_space(byte_fallback, text):
    ours, theirs = byte_fallback
    prompt, tokens = ours.encode("b"), ours.encode(text)
    assert "b" + "".join(pieces_of(ours, tokens)) == theirs.decode(prompt + tokens)


def test_a_character_comes_whole_with_its_last_byte(byte_fallback):
    ours, _ = byte_fallback
    assert pieces_of(ours, ours.encode("😀")) == [" ", "", "", "", "😀", ""]


def test_an_added_run_of_spaces_comes_as_spaces(byte_fallback):
    ours, _ = byte_fallback
    assert pieces_of(ours, ours.encode("   ab")) == ["  ", "  ", "ab", ""]

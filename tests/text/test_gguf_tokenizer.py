"""Tokenizers rebuilt from GGUF files, against those that the files were made from."""

import itertools
import json
from unittest import mock

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from tiktoken_ext import openai_public
from transformers.convert_slow_tokenizer import TikTokenConverter

from inspan.core.errors import InspanError
from inspan.engine.grammar.matcher import _vocabulary
from inspan.text import bpe
from inspan.text.tokenizer import Tokenizer
from tests.checkpoint.gguf_files import byte_level_vocabulary, finish, needs, run
from tests.checkpoint.mistral_files import DATA, write_tekken
from tests.serving import model_folder
from tests.text.samples import texts

SENTENCE_PIECE = sentencepiece.SentencePieceProcessor(str(DATA / "tokenizer.model.v1"))


def rebuilt(folder, add_vocabulary):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    add_vocabulary(writer)
    finish(writer)
    return Tokenizer(folder / "vocabulary.gguf")


def assert_same_ids(ours, theirs):
    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(texts)
    def check(text):
        assert ours.encode(text, add_special_tokens=False) == theirs(text)

    check()


def sentence_piece_vocabulary(space_prefix=True):
    model, ids = SENTENCE_PIECE, range(SENTENCE_PIECE.vocab_size())
    kinds = [
        2 if model.is_unknown(id) else 3 if model.is_control(id) else 6 if model.is_byte(id) else 1
        for id in ids
    ]

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*map(model.id_to_piece, ids), "<think>", "[PAD1]"])
        writer.add_token_scores([*map(model.get_score, ids), -1000.0, -10000.0])
        writer.add_token_types([*kinds, 4, 5])
        writer.add_bos_token_id(model.bos_id())
        writer.add_eos_token_id(model.eos_id())
        writer.add_add_space_prefix(space_prefix)

    return add


def test_sentence_piece(tmp_path):
    ours = rebuilt(tmp_path, sentence_piece_vocabulary())
    assert_same_ids(ours, SENTENCE_PIECE.encode)
    tokens = ours.encode("Hi 𝔘</s>")
    assert tokens == [1, *SENTENCE_PIECE.encode("Hi 𝔘"), 2]
    assert b"".join(map(ours.token_bytes, tokens[1:-1])).decode() == " Hi 𝔘"
    assert (ours.eos_token, ours.special_tokens) == (2, {0, 1, 2})
    assert (ours.token_text(32000), ours.token_text(32001)) == ("<think>", "")
    grammars = _vocabulary(str(ours.path), 32064)
    assert grammars.decode_str(tokens[1:-1]) == " Hi 𝔘"


def test_sentence_piece_without_a_space_first_as_in_gemma(tmp_path):
    ours = rebuilt(tmp_path, sentence_piece_vocabulary(space_prefix=False))
    assert ours.encode("Hi there<think>") == [1, *map(ours.token_id, ["Hi", "▁there", "<think>"])]
    assert ours.decode(ours.encode(" Hi", add_special_tokens=False)) == " Hi"


def test_gemmas_markers_stay_whole_where_a_file_calls_them_normal(tmp_path):
    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<start_of_turn>", "<end_of_turn>", "a", "  "])
        writer.add_token_scores([0.0] * 4)
        writer.add_token_types([1, 1, 1, 4])
        writer.add_add_space_prefix(False)

    ours = rebuilt(tmp_path, add)
    assert ours.encode("<start_of_turn>  a<end_of_turn>") == [0, 3, 2, 1]
    assert (ours.special_tokens, ours.token_text(3)) == ({0, 1}, "  ")


def test_smollm(tmp_path):
    theirs = tokenizers.Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    ours = rebuilt(tmp_path, byte_level_vocabulary(theirs.to_str(), "smollm", "{{ messages }}"))
    assert_same_ids(ours, lambda text: theirs.encode(text).ids)
    assert ours.encode("<|im_start|>a") == theirs.encode("<|im_start|>a").ids
    assert ours.own_templates["default"] == "{{ messages }}"


def o200k():
    """tiktoken's pattern, without the download of its vocabulary."""
    with mock.patch.object(openai_public, "load_tiktoken_bpe"):
        return openai_public.o200k_base()["pat_str"]


def small_vocabulary(folder):
    source = json.loads(Tokenizer(write_tekken(folder, 3)).as_json())
    vocab, merges = source["model"]["vocab"], list(map(tuple, source["model"]["merges"]))
    for left, right in (
        "20",
        "25",
        "12",
        "34",
        ("12", "3"),
        ("20", "2"),
        (".", "/"),
        ("Ċ", "/"),
        "s'",
        "eÌ",
    ):
        vocab.setdefault(left + right, len(vocab))
        merges.append((left, right))
    source["model"]["merges"] = merges
    return source, vocab, merges


@pytest.mark.parametrize("pre", ["qwen2", "llama-bpe", "gpt-2", "tekken", "qwen35", "gpt-4o"])
def test_each_way_of_splitting_words(pre, tmp_path):
    """On one small vocabulary, with each family's rules as transformers or Mistral has them."""
    source, vocab, merges = small_vocabulary(tmp_path)
    theirs = tokenizers.Tokenizer.from_str(json.dumps(source))
    if pre in ("llama-bpe", "gpt-4o"):
        words = tokenizers.Regex(TikTokenConverter().pattern if pre == "llama-bpe" else o200k())
        theirs.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(words, "isolated")
    elif pre != "tekken":
        family = getattr(
            transformers,
            {"qwen2": "Qwen2", "qwen35": "Qwen3_5", "gpt-2": "GPT2"}[pre] + "Tokenizer",
        )
        theirs = family(vocab=vocab, merges=merges).backend_tokenizer
    ours = rebuilt(tmp_path, byte_level_vocabulary(json.dumps(source), pre))
    assert_same_ids(ours, lambda text: theirs.encode(text, add_special_tokens=False).ids)
    for text in ("cats's 12345", "hé́e̖\u0332 नमस्ते"):
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False).ids
    assert ours.encode("") == ([1] if pre in ("llama-bpe", "tekken") else [])


PROSE = (
    "It's 2025: cats's 12345 ./runIt\n/x  \r\n\n 中文abc。かなカナ 한글 héllo HTTPServer ($5)!  "
)


def by_llama_cpp(ours, text):
    flags = "--ids", "--no-bos", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "-m", ours.path, "-p", text, *flags))


@needs("llama-tokenize")
@pytest.mark.parametrize("pre", ["deepseek-llm", "deepseek-v3", "kimi-k2", "minimax-m2"])
def test_words_are_split_as_by_llama_cpp(pre, tmp_path):
    """Any two bytes of the text can merge, so nearly every cut shows."""
    text = PROSE.lower() if pre == "kimi-k2" else PROSE  # Kimi cuts at capitals, and llama.cpp not
    characters = bpe.spelled(text.encode())
    merges = list(dict.fromkeys(itertools.pairwise(characters)))
    for order in (merges, merges[::-1]):
        vocab = bpe.token_ids([*bpe.BYTE_OF_CHARACTER, *map("".join, order)])
        source = {"added_tokens": [], "model": {"vocab": vocab, "merges": order}}
        ours = rebuilt(tmp_path, byte_level_vocabulary(json.dumps(source), pre))
        assert ours.encode(text, False) == by_llama_cpp(ours, text)


def test_gemma_4_has_its_merges_listed(tmp_path):
    def add(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(["<bos>", "<turn|>", "a", "▁", "aa", "▁a", "<0xC3>", "<0xA9>"])
        writer.add_token_types([3, 3, 1, 1, 1, 1, 6, 6])
        writer.add_token_merges(["▁ a", "a a"])
        writer.add_bos_token_id(0)
        writer.add_add_space_prefix(False)

    ours = rebuilt(tmp_path, add)
    assert ours.encode("aa aaé<turn|>") == [0, 4, 5, 2, 6, 7, 1]
    assert ours.decode([5, 6, 7]) == " aé"


def test_an_unknown_way_of_splitting_is_refused(tmp_path):
    source = Tokenizer(write_tekken(tmp_path, 3)).as_json()
    with pytest.raises(InspanError, match=r"(?s)model-unsupported.*'chameleon'.*--tokenizer"):
        rebuilt(tmp_path, byte_level_vocabulary(source, "chameleon"))

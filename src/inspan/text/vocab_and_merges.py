"""GPT-2's tokenizer from the two files in which older models, such as OPT, keep it."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged, read_json, read_text
from inspan.text.bpe import surround_texts

VOCAB_AND_MERGES = ("vocab.json", "merges.txt")
_END = "<|endoftext|>"


def read_vocab_and_merges(folder: Path, special_tokens: Mapping[str, str]) -> Tokenizer:
    config = Config.if_present(folder / "tokenizer_config.json")
    kind = config.get("tokenizer_class", str, "GPT2Tokenizer")
    if kind.removesuffix("Fast") != "GPT2Tokenizer":  # others split text by rules of their own
        raise damaged(folder, f"has no tokenizer.json, which a {kind} needs", "Download it.")
    vocab_path, merges_path = (folder / name for name in VOCAB_AND_MERGES)
    vocab, lines = read_json(vocab_path), read_text(merges_path).split("\n")
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    try:
        merges = [(left, right) for left, right in pairs]
        tokenizer = Tokenizer(models.BPE(vocab, merges))
    except Exception as error:  # the library has no error type of its own
        raise damaged(vocab_path, f"and merges.txt are not a tokenizer: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(config.get("add_prefix_space", bool, False))
    tokenizer.decoder = decoders.ByteLevel()
    named = {"bos_token": _END, "eos_token": _END, "unk_token": _END, **special_tokens}
    tokenizer.add_special_tokens(list(named.values()))
    if config.get("add_bos_token", bool, False):
        surround_texts(tokenizer, {"bos": named["bos_token"]})
    return tokenizer

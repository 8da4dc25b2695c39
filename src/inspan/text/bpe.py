"""Building a byte-pair tokenizer from a vocabulary that came in another format."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

Merge = tuple[str, str]


class Vocabulary(NamedTuple):
    backend: Tokenizer
    named_tokens: dict[str, str]  # `bos_token`, `eos_token` and the like
    chat_templates: Mapping[str, str] = {}  # by name, if the same file holds any


class Splitting(NamedTuple):
    """How text is cut into the words that merges stay within."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is never built from merges
    normalizer: normalizers.Normalizer | None = None


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell unprintable bytes with the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


BYTE_OF_CHARACTER = _byte_level_alphabet()
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def spelled(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def token_ids(spellings: Sequence[str]) -> dict[str, int]:
    """A repeated spelling gives way to one that no text has, so that no id is left out."""
    ids: dict[str, int] = {}
    for token, spelling in enumerate(spellings):
        ids[f"<repeated {token}>" if spelling in ids else spelling] = token
    return ids


def ways_to_make(tokens: Iterable[str], known: Container[str]) -> list[Merge]:
    """The merges of a tokenizer that joins whichever pair makes the earliest of `tokens`."""
    return [
        (left, right)
        for token in tokens
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and (right := token[cut:]) in known
    ]


def byte_level(ids: dict[str, int], merges: list[Merge], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if splitting.normalizer:
        tokenizer.normalizer = splitting.normalizer
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_whole_tokens(tokenizer: Tokenizer, spellings: Iterable[str], special: bool) -> None:
    """These are found in a text before anything else is done to it."""
    tokenizer.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text in spellings if text]
    )


def surround_texts(tokenizer: Tokenizer, ends: Mapping[str, str]) -> None:
    """With the tokens that `ends` has under "bos" and "eos"."""
    tokens = [
        {"id": role, "ids": [tokenizer.token_to_id(spelling)], "tokens": [spelling]}
        for role, spelling in ends.items()
    ]
    template = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in ends]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)

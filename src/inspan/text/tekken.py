"""Mistral's tokenizer, from tekken.json."""

from pathlib import Path
from typing import Annotated

import msgspec
from tokenizers import Regex, normalizers

from inspan.checkpoint.files import damaged, read_text
from inspan.text import bpe

TEKKEN_FILE = "tekken.json"
# After its first character, this keeps a special token's spelling from being taken for the token.
# It is a noncharacter, and is gone before the text is cut into words.
GUARD = "\ufdd0"
_OLD_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip


class _Settings(msgspec.Struct):
    pattern: str
    default_vocab_size: Annotated[int, msgspec.Meta(ge=1)]
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
    version: str


class _Token(msgspec.Struct):
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    token_str: str


class _Tekken(msgspec.Struct):
    config: _Settings
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def splitting(pattern: str) -> bpe.Splitting:
    unguard = normalizers.Replace(Regex(rf"(?<=[\[<]){GUARD}"), "")
    return bpe.Splitting((pattern,), whole_words=True, normalizer=unguard)


def read_tekken(path: Path) -> bpe.Vocabulary:
    try:
        file = msgspec.json.decode(read_text(path), type=_Tekken)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, f"is not a tekken tokenizer: {error}") from None
    reserved = file.config.default_num_special_tokens
    special = [token.token_str for token in file.special_tokens or []] or [*_OLD_SPECIAL_TOKENS]
    special += [f"<SPECIAL_{token}>" for token in range(len(special), reserved)]
    ordinary = [
        bpe.spelled(token.token_bytes)
        for token in file.vocab[: file.config.default_vocab_size - reserved]
    ]
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    if len(special) + len(ordinary) != file.config.default_vocab_size or len(special) != reserved:
        raise damaged(path, "does not have as many tokens as its config says")
    if not set(named.values()) <= set(special):
        raise damaged(path, "has no <s> or no </s>")
    merges = bpe.ways_to_make(ordinary, set(ordinary))
    try:
        rule = splitting(file.config.pattern)
        backend = bpe.byte_level(bpe.token_ids(special + ordinary), merges, rule)
    except Exception as error:  # the library has no error type of its own
        raise damaged(path, f"is not a tekken tokenizer: {error}") from None
    bpe.add_whole_tokens(backend, special, special=True)
    bpe.surround_texts(backend, {"bos": named["bos_token"]})
    # The name that GGUF files also use in place of a template's text.
    return bpe.Vocabulary(backend, named, {"default": f"mistral-{file.config.version}-tekken"})

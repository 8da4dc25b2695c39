"""A model's tokenizer: text to token ids, and each token's bytes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged, read_text
from inspan.checkpoint.gguf.sets import is_gguf
from inspan.core.errors import RequestError
from inspan.text.bpe import BYTE_OF_CHARACTER, Vocabulary
from inspan.text.gguf_tokenizer import has_gguf_tokenizer, read_gguf_tokenizer
from inspan.text.tekken import TEKKEN_FILE, read_tekken
from inspan.text.tiktoken_model import TIKTOKEN_FILE, read_tiktoken_model
from inspan.text.vocab_and_merges import VOCAB_AND_MERGES, read_vocab_and_merges

TOKENIZER_FILE = "tokenizer.json"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _named_special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like."""
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        config = Config.if_present(folder / file)
        for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"):
            token = config.get(f"{role}_token", str | dict[str, Any], None)
            if token:
                named[f"{role}_token"] = token if isinstance(token, str) else token.get("content")
    return {name: token for name, token in named.items() if isinstance(token, str)}


def has_tokenizer(path: Path) -> bool:
    if is_gguf(path):
        return has_gguf_tokenizer(path)
    if path.name == TEKKEN_FILE:
        return path.exists()
    return _stored_files(path) is not None


def _stored_files(folder: Path) -> tuple[str, ...] | None:
    choices = (TOKENIZER_FILE,), VOCAB_AND_MERGES, (TIKTOKEN_FILE,)
    return next((own for own in choices if all((folder / name).exists() for name in own)), None)


def _read_vocabulary(path: Path) -> Vocabulary:
    if is_gguf(path):
        return read_gguf_tokenizer(path)
    if path.name == TEKKEN_FILE:
        return read_tekken(path)
    named = _named_special_tokens(path)
    if (files := _stored_files(path)) == VOCAB_AND_MERGES:
        backend = read_vocab_and_merges(path, named)
    elif files == (TIKTOKEN_FILE,):
        backend = read_tiktoken_model(path)
    else:
        backend = _read_json_backend(path / TOKENIZER_FILE)
    _add_configured_tokens(backend, Config.if_present(path / "tokenizer_config.json"))
    return Vocabulary(backend, named)


def _read_json_backend(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library has no error type of its own
        raise damaged(path, f"is not a tokenizer: {error}") from None


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: Config) -> None:
    """Some models list their newest special tokens in tokenizer_config.json alone."""
    entries = config.get("added_tokens_decoder", dict[str, dict[str, Any]], {})
    for key in sorted(entries, key=lambda key: (len(key), key)):
        content = entries[key].get("content")
        if isinstance(content, str) and backend.token_to_id(content) is None:
            flags = {flag: bool(entries[key].get(flag)) for flag in _ADDED_TOKEN_FLAGS}
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])


class Tokenizer:
    def __init__(self, path: Path) -> None:
        """From a folder in Hugging Face's layout, a GGUF file or a tekken.json."""
        self.path = path
        self._backend, self.named_tokens, self.own_templates = _read_vocabulary(path)
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = frozenset(id for id, token in added.items() if token.special)
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        eos = self.named_tokens.get("eos_token")
        self.eos_token: int | None = self._backend.token_to_id(eos) if eos else None
        decoder = self._backend.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["aĠb"]) == "a b"
        # Elsewhere added tokens are spelled like the rest: Gemma's runs of spaces are among them.
        self._bytes: dict[int, bytes] = {
            id: token.content.encode()
            for id, token in added.items()
            if token.special or self._is_byte_level
        }

    @property
    def files(self) -> list[Path]:
        """Those that hold its vocabulary."""
        if not self.path.is_dir():
            return [self.path]
        return [self.path / name for name in _stored_files(self.path) or ()]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt has half of a surrogate pair at character {error.start}. "
                "Send valid Unicode.",
                "prompt",
            ) from None
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids
        return tokens

    def encodings(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool
    ) -> list[tokenizers.Encoding]:
        """Of texts or pairs that are valid Unicode, on all cores."""
        return list(self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens))

    def beginning(self, text: str, tokens: int) -> str:
        """As much of it as so many tokens spell."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        return text if len(encoding) <= tokens else text[: encoding.offsets[tokens - 1][1]]

    def as_json(self) -> str:
        source: str = self._backend.to_str()
        return source

    def add_special_token(self, name: str) -> int:
        self._backend.add_special_tokens([name])
        return self.encode(name, add_special_tokens=False)[-1]

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def added_in(self, text: str) -> list[str]:
        """The spellings of the added tokens that a short text has."""
        tokens = self._backend.encode(text, add_special_tokens=False).ids
        return [piece for piece in map(self.piece, tokens) if piece in self.added_tokens]

    def decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def piece(self, token: int) -> str:
        """How the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text: nothing, for an id that pads the model."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._spell(self.piece(token))
        return known

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _spell(self, piece: str) -> bytes:
        if self._is_byte_level and all(character in BYTE_OF_CHARACTER for character in piece):
            return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        decoder = self._backend.decoder
        # Decoders strip the space from a text's first token, so another goes before it.
        text: str = decoder.decode(["a", piece])[1:] if decoder else f" {piece}"
        return text.encode() if piece else b""

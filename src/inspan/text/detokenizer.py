"""Tokens to text, as they come."""

import codecs
from collections.abc import Container

from inspan.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """A character whose bytes span tokens comes out whole, with the last of them."""

    def __init__(
        self, tokenizer: Tokenizer, skip_special_tokens: bool, never_skipped: Container[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._never_skipped = never_skipped
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._decoder = _Utf8Decoder(errors="replace")

    def push(self, token: int) -> str:
        if token in self._skipped and token not in self._never_skipped:
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)

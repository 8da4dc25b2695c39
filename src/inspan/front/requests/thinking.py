"""Ending a reply's reasoning at its budget.

The engine knows nothing of it. The front cuts the output, writes the end of the reasoning itself,
and submits the request again with those tokens, as it does after a restart.
"""

import codecs
from typing import NamedTuple

from msgspec.structs import replace

from inspan.core.protocol.request import Output, TokenLogprobs
from inspan.text.replies.dialect import ThoughtMarks
from inspan.text.tokenizer import Tokenizer


class Budget(NamedTuple):
    tokens: int  # between the marks
    marks: ThoughtMarks


class ThinkingMeter:
    """Follows one choice. A character, or a mark that ends the reasoning, is never cut in two."""

    def __init__(self, budget: Budget, tokenizer: Tokenizer, max_tokens: int) -> None:
        self._left = budget.tokens
        self._unopened, self._ends, closing = budget.marks
        self._closing = tokenizer.encode(closing, add_special_tokens=False)
        self._longest_end = max(map(len, self._ends))
        self._tokenizer = tokenizer
        self._room = max_tokens - len(self._closing)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""
        self._is_over = False

    def cut(self, output: Output) -> Output | None:
        """What takes the place of the engine's output, if the budget ends in it."""
        if self._is_over:
            return None
        for position, token in enumerate(output.tokens):
            self._room -= 1
            is_allowed = self._allows(self._tokenizer.token_bytes(token))
            if self._is_over or self._room < 0:  # with no room for an answer, `max_tokens` ends it
                self._is_over = True
                break
            if not is_allowed:
                self._is_over = True
                certain = [TokenLogprobs(0.0, 1, [], []) for _ in self._closing]
                return replace(
                    output,
                    tokens=output.tokens[:position] + self._closing,
                    logprobs=output.logprobs and output.logprobs[:position] + certain,
                    finish_reason=None,
                )
        return None

    def _allows(self, spelling: bytes) -> bool:
        ends_character = bool(self._decoder.getstate()[0]) and b"\x80" <= spelling < b"\xc0"
        text = self._tail + self._decoder.decode(spelling)
        if self._unopened:
            self._tail = text = text.lstrip()
            if not text.startswith(self._unopened):
                self._is_over = not self._unopened.startswith(text)  # it does not reason
                return True
            text, self._unopened = text.removeprefix(self._unopened), ""
        else:
            self._left -= 1
        self._tail = text[-self._longest_end :]
        self._is_over = any(end in text for end in self._ends)
        if self._left >= 0 or ends_character:
            return True
        beginnings = tuple(end[:size] for end in self._ends for size in range(1, len(end)))
        return self._left >= -self._longest_end and text.endswith(beginnings)

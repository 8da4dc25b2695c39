"""Which tokens a request's grammar allows next. Any call here may be slow."""

import functools
import threading
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from inspan.core.protocol.request import Constraint, Sampling
from inspan.engine.grammar.trial import LIMITS, proven_grammar, require_no_error
from inspan.text.tokenizer import Tokenizer

_loading = threading.Lock()


class Grammar:
    """Raises ValueError if the constraint is invalid, or needs what llguidance lacks."""

    def __init__(self, constraint: Constraint, tokenizer_folder: str, vocab_size: int) -> None:
        source = proven_grammar(constraint)
        with _loading:
            self.vocabulary = _vocabulary(tokenizer_folder, vocab_size)
        self.vocab_size = vocab_size
        self.marker = constraint.starts_after.encode()
        self.start = LLMatcher(self.vocabulary, source, log_level=0, limits=LIMITS)
        self.start.compute_bitmask()  # some faults show only now, and its copies gain the cache
        require_no_error(self.start)


class Matcher:
    """Follows one request's output. Raises ValueError if the grammar fails on the way."""

    def __init__(self, grammar: Grammar, sampling: Sampling) -> None:
        self._grammar = grammar
        self._sampling = sampling
        self._parser = grammar.start.deep_copy()
        self._tokens = 0
        self._tail = b""  # of the text before the marker
        self.has_begun = not grammar.marker

    def feed(self, token: int) -> None:
        self._tokens += 1
        if self.has_begun:
            self._parser.consume_token(token)
            return
        vocabulary, marker = self._grammar.vocabulary, self._grammar.marker
        self._tail = self._tail[-len(marker) :] + vocabulary.decode_bytes([token])
        _, found, rest = self._tail.partition(marker)
        self.has_begun = bool(found)
        if rest := rest.lstrip():  # the marker ended inside the token
            self._parser.consume_tokens(vocabulary.tokenize_bytes(rest))

    def mask(self) -> bytes | None:
        """A bit for each token, in whole 32-bit words. None if the text is whole and must end."""
        grammar, sampling = self._grammar, self._sampling
        bits = bytearray(self._parser.compute_bitmask())
        require_no_error(self._parser)
        may_end = self._parser.is_accepting()
        _set_bit(bits, grammar.vocabulary.eos_token, False)
        if is_too_soon := self._tokens < sampling.min_tokens:
            for token in sampling.stop_tokens:
                _set_bit(bits, token, False)
        del bits[-(-grammar.vocab_size // 32) * 4 :]
        if bits == bytes(len(bits)):
            if may_end:
                return None
            raise ValueError("it needs a token that the model lacks or that `min_tokens` forbids")
        if may_end and not is_too_soon:
            for token in sampling.stop_tokens:
                _set_bit(bits, token, True)
        return bytes(bits)


@functools.cache
def _vocabulary(folder: str, vocab_size: int) -> LLTokenizer:
    """Its end token is a made-up one, since each request has stop tokens of its own."""
    tokenizer = Tokenizer(Path(folder))
    end = tokenizer.add_special_token("<|inspan_end|>")
    return LLTokenizer(tokenizer.as_json(), n_vocab=max(vocab_size, end + 1), eos_token=end)


def _set_bit(bits: bytearray, token: int, is_set: bool) -> None:
    byte, bit = divmod(token, 8)
    bits[byte] = bits[byte] & ~(1 << bit) | is_set << bit

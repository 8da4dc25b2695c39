"""Log-probabilities in the two shapes that OpenAI gives them, and in vLLM's.

Each token's are encoded at once: as objects, they would take eight times the memory.
"""

import itertools
from collections.abc import Sequence

import msgspec

from inspan.core.abandon import stop_if_abandoned
from inspan.core.protocol.request import TokenLogprobs
from inspan.front.python_api.results import logprobs_by_token
from inspan.front.requests.completion import Delta
from inspan.text.detokenizer import Detokenizer
from inspan.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity
_INLINE_ENTRIES = 2048  # a few milliseconds' work


def is_large(deltas: Sequence[Delta]) -> bool:
    """Whether writing them out would hold up other streams."""
    entries = 0
    for delta in deltas:
        entries += len(delta.tokens)
        for scores in (delta.logprobs, delta.prompt_logprobs):
            entries += len(scores) * (1 + len(scores[0].top_tokens)) if scores else 0
    return entries > _INLINE_ENTRIES


class TokenNames:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self.tokenizer = tokenizer
        self._as_ids = as_ids

    def name(self, token: int) -> str:
        """A piece of a character is named by its bytes, so that two of them never look alike."""
        if self._as_ids or self.tokenizer is None:
            return f"token_id:{token}"
        spelling = self.tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class LegacyLogprobs:
    """For one choice of `/v1/completions`, whose text offsets run on from chunk to chunk."""

    def __init__(self, names: TokenNames, skip_special_tokens: bool) -> None:
        self._names = names
        self._detokenizer = names.tokenizer and Detokenizer(names.tokenizer, skip_special_tokens)
        self._offset = 0

    def of_prompt(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprobs], text: str
    ) -> dict[str, list[object]]:
        """For a prompt that is echoed as `text`. Nothing predicts its first token."""
        names = self._names
        pieces = spelled(names.tokenizer, tokens)
        offsets = itertools.accumulate(map(len, pieces[:-1]), initial=0)
        # The tokenizer may have put a special token or a space before the text.
        added = max(0, "".join(pieces).find(text))
        self._offset = len(text)
        return {
            "tokens": [names.name(token) for token in tokens],
            "token_logprobs": [None, *(_clamped(score.logprob) for score in scores)],
            "top_logprobs": [None, *map(self._top, tokens[1:], scores)],
            "text_offset": [min(max(0, at - added), len(text)) for at in offsets],
        }

    def of(self, tokens: Sequence[int], scores: Sequence[TokenLogprobs]) -> dict[str, list[object]]:
        return {
            "tokens": [self._names.name(token) for token in tokens],
            "token_logprobs": [_clamped(score.logprob) for score in scores],
            "top_logprobs": [self._top(*pair) for pair in zip(tokens, scores, strict=True)],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top(self, chosen: int, score: TokenLogprobs) -> msgspec.Raw:
        pairs = [*zip(score.top_tokens, score.top_logprobs, strict=True), (chosen, score.logprob)]
        return _encoded({self._names.name(token): _clamped(logprob) for token, logprob in pairs})

    def _advance(self, token: int) -> int:
        offset = self._offset
        if self._detokenizer:
            self._offset += len(self._detokenizer.push(token))
        return offset


def spelled(tokenizer: Tokenizer | None, tokens: Sequence[int]) -> list[str]:
    """The text that each token of a prompt adds."""
    if tokenizer is None:
        return [""] * len(tokens)
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces = [detokenizer.push(token) for token in tokens]
    pieces[-1] += detokenizer.finish()
    return pieces


def vllm_prompt_logprobs(
    names: TokenNames, tokens: Sequence[int], scores: list[TokenLogprobs], top_count: int
) -> object:
    """vLLM's own shape: for each token, a map by id of that token and the likeliest ones."""
    entries: list[object] = [None]
    for token, score in zip(tokens[1:], with_top(scores, top_count), strict=True):
        entry = logprobs_by_token(token, score, names.tokenizer)
        for one in entry.values():
            one.logprob = _clamped(one.logprob)
        entries.append(_encoded(entry))
    return entries


def with_top(scores: list[TokenLogprobs], count: int) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(one.logprob, one.rank, one.top_tokens[:count], one.top_logprobs[:count])
        for one in scores
    ]


def chat_logprobs(
    names: TokenNames, tokens: Sequence[int], scores: Sequence[TokenLogprobs]
) -> dict[str, object]:
    def entry(token: int, logprob: float) -> dict[str, object]:
        spelling = list(names.tokenizer.token_bytes(token)) if names.tokenizer else None
        return {"token": names.name(token), "logprob": _clamped(logprob), "bytes": spelling}

    content = [
        _encoded(
            entry(token, score.logprob)
            | {"top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs))}
        )
        for token, score in zip(tokens, scores, strict=True)
    ]
    return {"content": content}


def _encoded(value: object) -> msgspec.Raw:
    stop_if_abandoned()
    return msgspec.Raw(msgspec.json.encode(value))


def _clamped(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR  # written so that NaN is caught too

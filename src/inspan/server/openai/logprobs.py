"""Log-probabilities in the two shapes that OpenAI gives them."""

from collections.abc import Sequence

from inspan.core.request import TokenLogprobs
from inspan.text.detokenizer import Detokenizer
from inspan.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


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

    def of(self, tokens: Sequence[int], scores: Sequence[TokenLogprobs]) -> dict[str, object]:
        return {
            "tokens": [self._names.name(token) for token in tokens],
            "token_logprobs": [_clamped(score.logprob) for score in scores],
            "top_logprobs": [self._top(*pair) for pair in zip(tokens, scores, strict=True)],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top(self, chosen: int, score: TokenLogprobs) -> dict[str, float]:
        pairs = [*zip(score.top_tokens, score.top_logprobs, strict=True), (chosen, score.logprob)]
        return {self._names.name(token): _clamped(logprob) for token, logprob in pairs}

    def _advance(self, token: int) -> int:
        offset = self._offset
        if self._detokenizer:
            self._offset += len(self._detokenizer.push(token))
        return offset


def chat_logprobs(
    names: TokenNames, tokens: Sequence[int], scores: Sequence[TokenLogprobs]
) -> dict[str, object]:
    def entry(token: int, logprob: float) -> dict[str, object]:
        spelling = list(names.tokenizer.token_bytes(token)) if names.tokenizer else None
        return {"token": names.name(token), "logprob": _clamped(logprob), "bytes": spelling}

    content = [
        {
            **entry(token, score.logprob),
            "top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs)),
        }
        for token, score in zip(tokens, scores, strict=True)
    ]
    return {"content": content}


def _clamped(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR  # written so that NaN is caught too

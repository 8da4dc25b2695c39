"""`LLM`'s methods for embeddings and scores, and what they return. Names are vLLM's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec.structs import asdict

from inspan.core.errors import RequestError
from inspan.front.pooling.params import PoolingParams, checked_params
from inspan.front.pooling.pooler import Batch, Input, Pooler
from inspan.front.pooling.vectors import Vectors
from inspan.front.python_api.background import BackgroundFront

GivenText = str | Sequence[int] | Mapping[str, Any]
_Output = TypeVar("_Output")
_PART_INPUTS = 512  # the device starts on so many while the next are tokenised


@dataclass(eq=False)
class EmbeddingOutput:
    array: Vectors

    @cached_property
    def embedding(self) -> list[float]:
        """Made on first use: it takes eight times the memory."""
        values: list[float] = self.array.tolist()
        return values

    @property
    def hidden_size(self) -> int:
        return len(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EmbeddingOutput) and np.array_equal(self.array, other.array)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    finished: bool = True


class PoolingMethods:
    """`tokenization_kwargs` and `truncate_prompt_tokens` set fields of the PoolingParams."""

    _background: BackgroundFront
    _cache_epoch: str

    def embed(
        self,
        prompts: GivenText | Sequence[GivenText],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        pooler = self._pooler(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        return self._pool(pooler.embed(_inputs(prompts)), EmbeddingOutput, use_tqdm)

    def classify(
        self,
        prompts: GivenText | Sequence[GivenText],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        pooler = self._pooler(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        batch = pooler.classify(_inputs(prompts))
        return self._pool(batch, lambda row: ClassificationOutput(row.tolist()), use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query with each document, or each query with the document at its index."""
        pooler = self._pooler(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        batch = pooler.score(_strings(queries), _strings(documents))
        return self._pool(batch, lambda row: ScoringOutput(row.item()), use_tqdm)

    def _pooler(
        self,
        given: object,
        truncation: int | None,
        changes: Mapping[str, Any] | None,
        adapter: object,
    ) -> Pooler:
        if adapter is not None:
            raise RequestError("LoRA adapters apply only to generating text.", "lora_request")
        if not isinstance(given, PoolingParams | None):
            raise RequestError("`pooling_params` must be one PoolingParams.", "pooling_params")
        fields = asdict(given or PoolingParams()) | dict(changes or {})
        if truncation is not None:
            fields["truncate_prompt_tokens"] = truncation
        return Pooler(self._background.front, checked_params(fields), "prompts", self._cache_epoch)

    def _pool(
        self, batch: Batch, output: Callable[[Vectors], _Output], show_progress: bool
    ) -> list[PoolingRequestOutput[_Output]]:
        firsts = range(0, batch.count, _PART_INPUTS)
        parts = [partial(batch.job, first, first + _PART_INPUTS) for first in firsts]
        ended = self._background.run(self._background.complete_parts(parts, show_progress))
        rows = (
            row
            for job, generation in ended
            for row in zip(job.results(generation), job.tokens, strict=True)
        )
        return [
            PoolingRequestOutput(str(index), output(row), tokens)
            for index, (row, tokens) in enumerate(rows)
        ]


def _inputs(given: Any) -> list[Input]:
    is_one = isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__")
    batch = [given] if is_one else list(given)
    return [batch] if batch and isinstance(batch[0], Integral) else [*map(_input, batch)]


def _input(given: Any) -> Input:
    match given:
        case str():
            return given
        case {"prompt_token_ids": tokens, **rest} if set(rest) <= {"prompt"}:
            return _input(tokens)
        case {"prompt": str(text), **rest} if not rest:
            return text
    if isinstance(given, bytes | Mapping) or not hasattr(given, "__iter__"):
        message = "A prompt must be text, token ids, or a dict with `prompt` or `prompt_token_ids`."
        raise RequestError(message, "prompts")
    return list(given)


def _strings(given: Any) -> list[str]:
    inputs = _inputs(given)
    if len(strings := [one for one in inputs if isinstance(one, str)]) < len(inputs):
        raise RequestError("Queries and documents must be text.", "prompts")
    return strings

"""From a request for embeddings or scores to the engine's requests, or to a clear refusal."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from inspan.core.errors import RequestError
from inspan.core.limits import which_limit
from inspan.core.model.pooling import PoolingSpec
from inspan.core.protocol.request import Request, Sampling, Texts
from inspan.front.front import Front
from inspan.front.pooling import vectors
from inspan.front.pooling.params import PoolingParams
from inspan.front.pooling.texts import Pair, TextEncoder, Tokenized
from inspan.front.pooling.vectors import Vectors
from inspan.front.requests.admission import CheckedJob
from inspan.front.requests.completion import Generation
from inspan.front.requests.params import SamplingParams
from inspan.front.requests.prompts import ContextExceeded, Job, most_prompt_bytes

Input = str | Sequence[int]
_PACK_TOKENS = 2048  # a CPU's step, so that another client's short text never waits for long
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_FOR_PAIRS = ("max_tokens_per_query", "max_tokens_per_doc")
_FOR_TEMPLATES = ("instruction", "chat_template_kwargs")
_NO_TOKENS = SamplingParams(max_tokens=0, detokenize=False)
_NO_SAMPLING = Sampling()


@dataclass(frozen=True)
class PoolingJob:
    checked: CheckedJob
    tokens: list[list[int]]  # for each result
    head: PoolingSpec
    finish: Callable[[Vectors], Vectors]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.checked.requests)

    def results(self, generation: Generation) -> Vectors:
        """A row for each text or pair, once the generation has ended."""
        data = bytearray().join(completion.vectors for completion in generation.completions)
        return self.finish(np.frombuffer(data, np.float32).reshape(-1, self.head.width))


@dataclass(frozen=True)
class Batch:
    """A call whose fields have been checked, and whose texts are yet to be tokenised."""

    count: int
    job: Callable[[int, int], PoolingJob]  # for the inputs from one index up to another


class Pooler:
    """For one call, whose texts are in the field `field`. Safe in any thread."""

    def __init__(
        self, front: Front, params: PoolingParams, field: str, salt: str = "", priority: int = 0
    ) -> None:
        if front.model.spec.pooling is None:
            raise RequestError(
                "This model generates text, and makes no embeddings or scores. Use an embedding "
                "model or a reranker, or start this one with --runner pooling.",
                "model",
            )
        self._front = front
        self._head = front.model.spec.pooling
        self._params = params
        self._field = field
        self._job = Job(_NO_TOKENS, cache_salt=salt, priority=priority)
        self._context = front.capacity.max_model_len
        front.admission.check_priority(priority)
        self._most = params.truncate_prompt_tokens
        if self._most is not None:
            self._most = self._context if self._most < 0 else min(self._most, self._context)

    def embed(self, inputs: Sequence[Input]) -> Batch:
        head, params = self._head, self._params
        self._require(not head.labels)
        self._refuse_unused(*_FOR_PAIRS)
        if (size := params.dimensions) and size not in (head.dimensions or range(head.width + 1)):
            sizes = head.dimensions or f"1 to {head.width}"
            raise RequestError(f"`dimensions` is {size}. This model has {sizes}.", "dimensions")
        encoder = partial(self._encoder, self._prompt(), bool(head.text.uses_template))
        return self._single_texts(inputs, encoder, partial(vectors.embeddings, head, params))

    def classify(self, inputs: Sequence[Input]) -> Batch:
        head = self._head
        self._require(bool(head.labels))
        self._refuse_unused("dimensions", *_FOR_PAIRS)
        is_templated = bool(head.text.uses_template) and len(head.labels) > 1  # or it is for pairs
        encoder = partial(self._encoder, self._prompt(), is_templated)
        return self._single_texts(inputs, encoder, partial(vectors.scores, head, self._params))

    def score(self, queries: Sequence[str], documents: Sequence[str]) -> Batch:
        """One query with each document, or each query with the document at its index."""
        head, params = self._head, self._params
        self._require(len(head.labels) <= 1)
        self._refuse_unused("dimensions")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. "
                "Give one query, or one for each document.",
                self._field,
            )
        make = self._pairs if head.labels else self._similarities

        def job(first: int, end: int) -> PoolingJob:
            asking = queries if len(queries) == 1 else queries[first:end]
            return make(
                self._shortened(asking, params.max_tokens_per_query),
                self._shortened(documents[first:end], params.max_tokens_per_doc),
                first,
            )

        return Batch(len(documents), job)

    def _single_texts(
        self,
        inputs: Sequence[Input],
        make_encoder: Callable[[], TextEncoder],
        finish: Callable[[Vectors], Vectors],
    ) -> Batch:
        strings = [one for one in inputs if isinstance(one, str)]
        if 0 < len(strings) < len(inputs):
            message = f"`{self._field}` has both texts and token ids. Give one kind."
            raise RequestError(message, self._field)
        encoder = make_encoder() if len(strings) == len(inputs) else None
        if encoder is None:
            self._refuse_unused("prompt_name", *_FOR_TEMPLATES)

        def job(first: int, end: int) -> PoolingJob:
            if encoder:
                texts = self._fitting(encoder.encode(self._shortened(strings[first:end], 0)), first)
            else:
                texts = self._fitting(map(self._given_tokens, inputs[first:end]), first)
            requests = self._requests(texts, encoder.unpooled() if encoder else 0)
            return self._finished(requests, [text.tokens for text in texts], finish)

        return Batch(len(inputs), job)

    def _pairs(self, queries: Sequence[str], documents: Sequence[str], first: int) -> PoolingJob:
        encoder = self._encoder(self._prompt(), bool(self._head.text.uses_template))
        pairs: list[Pair] = list(zip(itertools.cycle(queries), documents))
        texts = self._fitting(encoder.encode(pairs), first)
        requests = self._requests(texts, encoder.unpooled())
        tokens = [text.tokens for text in texts]
        return self._finished(requests, tokens, partial(vectors.scores, self._head, self._params))

    def _similarities(
        self, queries: Sequence[str], documents: Sequence[str], first: int
    ) -> PoolingJob:
        """An embedding model scores a pair by its two embeddings."""
        requests, sides = [], []
        for strings, names in ((queries, ("query",)), (documents, _DOCUMENT_PROMPTS)):
            encoder = self._encoder(self._prompt(*names), bool(self._head.text.uses_template))
            sides.append(texts := self._fitting(encoder.encode(strings), first))
            requests += self._requests(texts, encoder.unpooled())
        tokens = [a.tokens + b.tokens for a, b in zip(itertools.cycle(sides[0]), sides[1])]
        finish = partial(vectors.similarities, self._head, self._params, len(queries))
        return self._finished(requests, tokens, finish)

    def _finished(
        self, requests: list[Request], tokens: list[list[int]], finish: Callable[[Vectors], Vectors]
    ) -> PoolingJob:
        return PoolingJob(CheckedJob(self._job, requests), tokens, self._head, finish)

    def _prompt(self, *preferred: str) -> str:
        rules, name = self._head.text, self._params.prompt_name
        prompts = dict(rules.prompts)
        if name is None:
            return next((prompts[n] for n in preferred if n in prompts), rules.default_prompt)
        if name not in prompts:
            known = ", ".join(f"`{own}`" for own in prompts) or "none"
            message = f"The model has no prompt `{name[:100]}`. It has {known}."
            raise RequestError(message, "prompt_name")
        return prompts[name]

    def _encoder(self, prompt: str, is_templated: bool) -> TextEncoder:
        model, params = self._front.model, self._params
        if not is_templated:
            self._refuse_unused(*_FOR_TEMPLATES)
        elif params.instruction is not None:
            prompt = params.instruction
        template = model.chat_template if is_templated else None
        tokenizer = model.require_tokenizer(self._field)
        return TextEncoder(tokenizer, template, self._head.text, params, prompt, self._most)

    def _shortened(self, strings: Sequence[str], tokens: int) -> Sequence[str]:
        """To so many tokens, if any. One that is too large to tokenise is refused."""
        most = most_prompt_bytes(self._context, self._front.settings.request_limits)
        field = self._field
        for text in strings:
            try:
                size = len(text) if text.isascii() else len(text.encode())
            except UnicodeEncodeError:
                message = "A text has half of a surrogate pair. Send valid Unicode."
                raise RequestError(message, field) from None
            if size > most:
                limit = which_limit("prompt_bytes")
                raise ContextExceeded(f"A text has over {most:,} bytes. Shorten it. {limit}", field)
        if not tokens:
            return strings
        tokenizer = self._front.model.require_tokenizer(field)
        return [tokenizer.beginning(text, tokens) for text in strings]

    def _given_tokens(self, given: Input) -> Tokenized:
        tokens = self._front.admission.checked_tokens(given, self._field)  # type: ignore[arg-type]
        if self._most is None or len(tokens) <= self._most:
            return Tokenized(tokens)
        start = len(tokens) - self._most if self._params.truncation_side == "left" else 0
        return Tokenized(tokens[start : start + self._most])

    def _fitting(self, texts: Iterable[Tokenized], first: int) -> list[Tokenized]:
        fitting = []
        for index, text in enumerate(texts, first):
            while len(text.tokens) > 1 and text.tokens[-1] == self._head.text.pad_token:
                text.tokens.pop()
            if not text.tokens:
                message = f"Input {index} has no tokens. Give it at least one."
                raise RequestError(message, self._field)
            if len(text.tokens) > self._context:
                raise ContextExceeded(
                    f"This model's maximum context length is {self._context} tokens, and input "
                    f"{index} has {len(text.tokens)}. Shorten it, or have it cut: set "
                    "`truncate_prompt_tokens` to -1.",
                    self._field,
                )
            fitting.append(text)
        return fitting

    def _requests(self, texts: list[Tokenized], unpooled: int) -> list[Request]:
        """An encoder's texts travel in packs. A decoder's go alone, and may share a prefix."""
        room = min(self._front.settings.max_num_batched_tokens or _PACK_TOKENS, _PACK_TOKENS)
        room *= self._front.model.spec.is_encoder
        packs: list[tuple[list[int], Texts]] = []
        for tokens, second_part in texts:
            if not packs or len(packs[-1][0]) + len(tokens) > room:
                packs.append(([], Texts([], [], unpooled)))
            prompt, pack = packs[-1]
            prompt += tokens
            pack.lengths.append(len(tokens))
            pack.second_parts.append(second_part)
        salt, priority = self._job.cache_salt, self._job.priority
        return [
            Request(0, prompt, 1, _NO_SAMPLING, cache_salt=salt, priority=priority, texts=pack)
            for prompt, pack in packs
        ]

    def _require(self, is_its_task: bool) -> None:
        if not is_its_task:
            raise RequestError(self._head.purpose, "model")

    def _refuse_unused(self, *names: str) -> None:
        for name in names:
            if getattr(self._params, name):
                message = f"`{name}` would have no effect on this model and input. Leave it out."
                raise RequestError(message, name)

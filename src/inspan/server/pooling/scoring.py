"""`/score`, and `/rerank` as Jina and Cohere have it: a number for each query and document."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import ClassVar

import msgspec

from inspan.core.errors import RequestError
from inspan.front.pooling.params import TokenCount
from inspan.front.pooling.pooler import Batch
from inspan.front.pooling.vectors import Vectors
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.pooling.common import PoolingBody, answer
from inspan.server.service import Service

_Texts = str | list[str] | None


class _PairsBody(PoolingBody, kw_only=True):
    max_tokens_per_query: TokenCount = 0
    max_tokens_per_doc: TokenCount = 0

    def batch(
        self, service: Service, queries: list[str], documents: list[str], field: str
    ) -> Batch:
        repeats = len(documents) if len(queries) == 1 else 1
        size = sum(map(len, queries)) * repeats + sum(map(len, documents))
        return self.pooler(service, field, len(documents), size).score(queries, documents)


class ScoreBody(_PairsBody, kw_only=True):
    """vLLM has had several names for the two sides. Give one of each."""

    queries: _Texts = None
    text_1: _Texts = None
    data_1: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    text_2: _Texts = None
    data_2: _Texts = None

    def side(self, *names: str) -> tuple[list[str], str]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(f"Give exactly one of `{'`, `'.join(names)}`.", names[0])
        texts = getattr(self, given[0])
        return [texts] if isinstance(texts, str) else texts, given[0]


class _Document(msgspec.Struct):
    text: str


class RerankBody(_PairsBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **PoolingBody.unsupported,
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
    }

    query: str
    documents: str | list[str | _Document]
    top_n: TokenCount = 0
    return_documents: bool = True


async def score(service: Service, exchange: Exchange) -> None:
    """A reranker's score for each pair, or the similarity of an embedding model's two vectors."""
    body = await exchange.parse(ScoreBody)
    queries, _ = body.side("queries", "text_1", "data_1")
    documents, field = body.side("documents", "items", "text_2", "data_2")

    def describe(rows: Vectors) -> dict[str, object]:
        scores = enumerate(rows[:, 0].tolist())
        return {"data": [{"index": i, "object": "score", "score": value} for i, value in scores]}

    batch = partial(body.batch, service, queries, documents, field)
    await answer(service, exchange, body, "score", batch, describe)


async def rerank(service: Service, exchange: Exchange) -> None:
    """The documents, with the most relevant to the query first."""
    body = await exchange.parse(RerankBody)
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [one if isinstance(one, str) else one.text for one in given]

    def describe(rows: Vectors) -> dict[str, object]:
        ranked = sorted(enumerate(rows[:, 0].tolist()), key=lambda one: -one[1])
        return {
            "results": [
                {"index": index, "relevance_score": value}
                | ({"document": {"text": documents[index]}} if body.return_documents else {})
                for index, value in ranked[: body.top_n or None]
            ]
        }

    batch = partial(body.batch, service, [body.query], documents, "documents")
    await answer(service, exchange, body, "rerank", batch, describe)


ROUTES = [
    *(Route("POST", f"{version}/score", score, ScoreBody) for version in ("", "/v1")),
    *(Route("POST", f"{version}/rerank", rerank, RerankBody) for version in ("", "/v1", "/v2")),
]

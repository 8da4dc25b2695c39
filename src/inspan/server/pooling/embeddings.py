"""`/v1/embeddings` and `/classify`: a vector for each text."""

import base64
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

import msgspec

from inspan.front.pooling.params import Dimensions
from inspan.front.pooling.pooler import Batch
from inspan.front.pooling.vectors import Vectors
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange
from inspan.server.pooling.common import PoolingBody, answer, as_inputs
from inspan.server.service import Service


class ClassifyBody(PoolingBody, kw_only=True):
    input: str | list[Any]
    add_special_tokens: bool = True


class EmbeddingBody(ClassifyBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        **PoolingBody.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


async def embed(service: Service, exchange: Exchange) -> None:
    """An embedding for each text, or for each list of token ids."""
    body = await exchange.parse(EmbeddingBody)

    def batch() -> Batch:
        inputs, size = as_inputs(body.input)
        return body.pooler(service, "input", len(inputs), size).embed(inputs)

    def encoded(row: Vectors) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(row.tolist()))  # which takes less than the floats

    def describe(rows: Vectors) -> dict[str, object]:
        return {
            "data": [
                {"index": index, "object": "embedding", "embedding": encoded(row)}
                for index, row in enumerate(rows)
            ]
        }

    await answer(service, exchange, body, "embd", batch, describe)


async def classify(service: Service, exchange: Exchange) -> None:
    """The likeliest label of each text, and the probability of every label."""
    body = await exchange.parse(ClassifyBody)

    def batch() -> Batch:
        inputs, size = as_inputs(body.input)
        return body.pooler(service, "input", len(inputs), size).classify(inputs)

    def describe(rows: Vectors) -> dict[str, object]:
        head = service.front.model.spec.pooling
        assert head
        return {
            "data": [
                {
                    "index": index,
                    "label": head.labels[row.argmax()],
                    "probs": row.tolist(),
                    "num_classes": len(row),
                }
                for index, row in enumerate(rows)
            ]
        }

    await answer(service, exchange, body, "classify", batch, describe)


ROUTES = [
    Route("POST", "/v1/embeddings", embed, EmbeddingBody),
    Route("POST", "/classify", classify, ClassifyBody),
]

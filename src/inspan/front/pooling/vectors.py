"""From the worker's vectors to what a request asked for. Each function makes a row for each."""

import numpy as np
from numpy.typing import NDArray

from inspan.core.model.pooling import PoolingSpec
from inspan.front.pooling.params import PoolingParams

Vectors = NDArray[np.float32]


def embeddings(head: PoolingSpec, params: PoolingParams, raw: Vectors) -> Vectors:
    """`dimensions` cuts before the length is set to 1, and the checkpoint's own cut after."""
    normalises = params.use_activation
    if normalises is None:
        normalises = head.activation == "normalise"
    kept = raw[:, : params.dimensions]
    kept = _normalised(kept) if normalises else kept
    return kept if params.dimensions else kept[:, : head.default_dimensions]


def scores(head: PoolingSpec, params: PoolingParams, logits: Vectors) -> Vectors:
    if params.use_activation is False or head.activation == "identity":
        return logits
    if head.activation == "sigmoid":
        totals = np.logaddexp(np.float32(0), logits)
    else:
        totals = np.logaddexp.reduce(logits, 1, keepdims=True)
    shares: Vectors = np.exp(logits - totals)
    return shares


def similarities(head: PoolingSpec, params: PoolingParams, queries: int, raw: Vectors) -> Vectors:
    """The first rows are the queries. A distance is negated, so that more is always nearer."""
    rows = embeddings(head, params, raw)
    first, second = np.split(_normalised(rows) if head.similarity == "cosine" else rows, [queries])
    if head.similarity in ("cosine", "dot"):
        return np.asarray((first * second).sum(1, keepdims=True))
    order = 1 if head.similarity == "manhattan" else 2
    return np.asarray(-np.linalg.norm(first - second, order, 1, keepdims=True))


def _normalised(rows: Vectors) -> Vectors:
    result: Vectors = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return result

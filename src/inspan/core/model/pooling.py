"""The head of a model that makes one vector of each text: an embedding, or the labels' scores."""

from typing import Literal

import msgspec

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]
OutputActivation = Literal["identity", "normalise", "sigmoid", "softmax"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


class DenseSpec(msgspec.Struct, frozen=True):
    module: str  # its tensors' name, less ".weight" or ".bias"
    outputs: int
    bias: bool = True
    activation: DenseActivation = "identity"
    folder: str = ""  # if its weights have a file of their own

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.module}" if self.folder else self.module


class TextRules(msgspec.Struct, frozen=True):
    """How the front makes tokens of a text, or of a query and a document."""

    prompts: tuple[tuple[str, str], ...] = ()  # by name; one may go before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    uses_template: bool | None = False  # None: if the chat template has a place for a pair
    template_takes_parts: bool = False
    add_generation_prompt: bool = False
    pad_token: int | None = None  # a classifying decoder reads the last token that is not this


class PoolingSpec(msgspec.Struct, frozen=True):
    """The worker pools and applies the layers. The front does the rest, as each request asks."""

    modes: tuple[PoolingMode, ...]  # their results lie side by side
    width: int  # of what the worker returns
    layers: tuple[DenseSpec, ...] = ()
    # In place of layers: the score is the first token's logit, less the second's if there is one.
    answers: tuple[int | str, ...] = ()
    labels: tuple[str, ...] = ()  # none for an embedding
    activation: OutputActivation = "identity"
    similarity: Similarity = "cosine"
    default_dimensions: int | None = None
    dimensions: tuple[int, ...] | None = None  # the only ones that a request may ask for
    usual_length: int | None = None  # to which sentence-transformers would cut a text
    text: TextRules = TextRules()

    @property
    def purpose(self) -> str:
        """For a request that has come to the wrong route."""
        if not self.labels:
            return "This is an embedding model. Use /v1/embeddings, or LLM.embed."
        if len(self.labels) == 1:
            return "This is a reranker. Use /rerank or /score, or LLM.score."
        return "This is a classifier. Use /classify, or LLM.classify."

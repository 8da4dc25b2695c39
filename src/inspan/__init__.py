"""A fast LLM server for the GPUs that people own. Only the names in `__all__` are public."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from inspan.core.version import __version__ as __version__

if TYPE_CHECKING:
    from inspan.core.errors import InspanError, RequestError
    from inspan.front.pooling.params import PoolingParams
    from inspan.front.python_api.inputs import TextPrompt, TokensPrompt
    from inspan.front.python_api.llm import LLM
    from inspan.front.python_api.lora import LoRARequest
    from inspan.front.python_api.pooling import (
        ClassificationOutput,
        EmbeddingOutput,
        PoolingRequestOutput,
        ScoringOutput,
    )
    from inspan.front.python_api.results import (
        CompletionOutput,
        Logprob,
        RequestMetrics,
        RequestOutput,
    )
    from inspan.front.requests.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "InspanError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that the engine and the worker do not load the front.
_MODULES = {
    "LLM": "front.python_api.llm",
    "LoRARequest": "front.python_api.lora",
    "SamplingParams": "front.requests.params",
    "StructuredOutputsParams": "front.requests.params",
    "CompletionOutput": "front.python_api.results",
    "Logprob": "front.python_api.results",
    "RequestOutput": "front.python_api.results",
    "RequestMetrics": "front.python_api.results",
    "TextPrompt": "front.python_api.inputs",
    "TokensPrompt": "front.python_api.inputs",
    "PoolingParams": "front.pooling.params",
    "PoolingRequestOutput": "front.python_api.pooling",
    "EmbeddingOutput": "front.python_api.pooling",
    "ClassificationOutput": "front.python_api.pooling",
    "ScoringOutput": "front.python_api.pooling",
    "InspanError": "core.errors",
    "RequestError": "core.errors",
}
# Scripts for vLLM import some of those names from these modules.
for _alias in ("inputs", "lora", "lora.request", "outputs", "pooling_params", "sampling_params"):
    sys.modules[f"{__name__}.{_alias}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'inspan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"inspan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])

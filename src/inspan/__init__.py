"""A fast LLM server for the GPUs that people own. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from inspan.core.version import __version__ as __version__

if TYPE_CHECKING:
    from inspan.core.errors import InspanError, RequestError
    from inspan.front.python_api.llm import LLM
    from inspan.front.python_api.lora import LoRARequest
    from inspan.front.python_api.results import CompletionOutput, Logprob, RequestOutput
    from inspan.front.requests.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "InspanError",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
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
    "InspanError": "core.errors",
    "RequestError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'inspan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"inspan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])

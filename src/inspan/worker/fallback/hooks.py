"""Where transformers hands attention over to us."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import transformers
from torch import Tensor

SERVING = "inspan"  # has no mask function, so transformers builds no masks
TRACING = "inspan_tracing"
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")  # not all models pass kwargs on


def _hand_over(*args: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*args, **options), None


transformers.AttentionInterface.register(SERVING, _hand_over)
transformers.AttentionInterface.register(TRACING, _hand_over)


def use_attention(model: Any, name: str) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = name


def body_of(model: Any) -> Any:
    """What turns text into the states that the head reads."""
    return model.base_model.get_decoder()


def run_body(model: Any, attend: Callable[..., Tensor], **inputs: Tensor) -> Any:
    """Each input has an entry for each token. `attend` is called for each attention."""
    before = _attend.set(attend)
    try:
        one_row = {name: values[None].long() for name, values in inputs.items()}
        return body_of(model)(**one_row, use_cache=False)
    finally:
        _attend.reset(before)

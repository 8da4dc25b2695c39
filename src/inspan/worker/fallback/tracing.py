"""Running a model on a few tokens, to see what it asks of attention."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from inspan.core.model.fallback import refusal
from inspan.families.common import MAX_HEAD_SIZE
from inspan.worker.fallback.hooks import TRACING, run_body, use_attention

_TOKENS = 5
_POISONED = 2
_EARLY_LAYERS = 4  # in which rounding has had no room to grow
_ROUNDING = 0.03
_LONGEST_MASK = 1 << 20
# Arguments that we apply, that the mask repeats, or that do not change attention's result.
_KNOWN_OPTIONS = {
    *("scaling", "s_aux", "softcap", "sliding_window", "is_causal", "dropout", "deterministic"),
    *("position_ids", "position_embeddings", "cache_position", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
_MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class AttentionCall(NamedTuple):
    kv_heads: int
    head_size: int  # the larger of a key's and a value's
    scale: float
    window: int


class _Trace:
    def __init__(self, length: int) -> None:
        self.calls: list[AttentionCall] = []
        self.keys: list[Tensor] = []
        self.masks: list[tuple[Tensor, _MaskFunction]] = []
        self._length = min(length, _LONGEST_MASK)

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """Notes the call, and gives each token its own value, so that none sees another."""
        for name in sorted(options.keys() - _KNOWN_OPTIONS):
            if options[name] is not None:
                raise refusal(f"its attention takes `{name}`, which ours does not apply")
        if any(part.shape[::2] != (1, _TOKENS) for part in (query, key, value)):
            raise refusal("its attention does not have one query and one key for each token")
        head_size = max(key.shape[3], value.shape[3])
        if head_size > MAX_HEAD_SIZE:
            raise refusal(f"its heads have size {head_size}, and the most is {MAX_HEAD_SIZE}")
        scale = options.get("scaling") or query.shape[3] ** -0.5
        window = self._window(attention_mask, options.get("sliding_window") or 0)
        self.calls.append(AttentionCall(key.shape[1], head_size, scale, window))
        self.keys.append(key)
        heads = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return heads.transpose(1, 2).contiguous()

    def _window(self, mask: Tensor | None, declared: int) -> int:
        """The mask decides, as in the model's plain pass. Some models declare no window."""
        length = self._length
        if mask is None:
            return declared if declared < length else 0
        sees = next((function for own, function in self.masks if own is mask), None)
        if sees is None:
            raise refusal("it makes an attention mask or bias of its own")
        zero, keys = torch.zeros((), dtype=torch.long), torch.arange(length)
        queries = torch.tensor([0, 1, length // 3, length // 2, length - 2, length - 1])[:, None]
        seen = sees(zero, zero, queries, keys).expand(len(queries), length)
        window = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            raise refusal("its attention mask is neither causal nor a sliding window")
        return window if window < length else 0


_trace: ContextVar[_Trace] = ContextVar("trace")


def _note_mask(mask_function: _MaskFunction, device: torch.device, **_: Any) -> Tensor:
    stand_in = torch.zeros(1, 1, _TOKENS, _TOKENS, device=device)
    _trace.get().masks.append((stand_in, mask_function))
    return stand_in


transformers.AttentionMaskInterface.register(TRACING, _note_mask)


@torch.inference_mode()
def trace_attention(model: Any, length: int) -> list[AttentionCall]:
    """Each call in a pass, for sequences of up to `length`. Refuses what we would get wrong.

    These tests are sharp in any dtype, so they find what the self-check could take for rounding.
    """
    use_attention(model, TRACING)
    positions = torch.arange(_TOKENS, device=model.device)
    tokens = positions + _TOKENS
    trace, _ = _run(model, length, tokens, position_ids=positions)
    if not trace.calls:
        raise refusal("none of its attention goes through AttentionInterface")
    if len(windows := {call.window for call in trace.calls} - {0}) > 1:
        raise refusal(f"its layers have windows of several sizes ({sorted(windows)})")
    if tokens.is_meta:
        return trace.calls

    with model.get_input_embeddings().register_forward_hook(_poison):
        _, hidden = _run(model, length, tokens, position_ids=positions)
    if hidden[positions != _POISONED].isnan().any():
        raise refusal("its tokens affect each other outside attention")
    if not torch.equal(trace.keys[0], _run(model, length, tokens)[0].keys[0]):
        raise refusal("it does not count positions from zero")
    same = torch.full_like(tokens, _TOKENS)
    for keys in _run(model, length, same, position_ids=same)[0].keys[:_EARLY_LAYERS]:
        if (keys - keys[:, :, :1]).abs().max() > _ROUNDING * keys.abs().max():
            raise refusal("it takes a token's place in the step for its position")
    return trace.calls


def _poison(_module: Any, _inputs: Any, embeddings: Tensor) -> None:
    """A convolution or a recurrence spreads this, however faint it is."""
    embeddings[0, _POISONED] = math.nan


def _run(model: Any, length: int, tokens: Tensor, **inputs: Tensor) -> tuple[_Trace, Tensor]:
    trace = _Trace(length)
    # Without a padding mask, transformers reads the positions, which the meta device cannot do.
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    before = _trace.set(trace)
    try:
        return trace, run_body(model, trace.attend, **inputs).last_hidden_state[0]
    finally:
        _trace.reset(before)

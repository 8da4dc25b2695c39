"""A model from transformers, in the shape of our decoder."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from inspan.core.model.spec import ModelSpec
from inspan.kernels.attention.paged_cache import HeadExtras
from inspan.kernels.attention.rope import Rope
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import PagedAttention
from inspan.model.residual import Residual
from inspan.model.rotary import rotary_table
from inspan.model.sharding import Shard
from inspan.transport.links import Collectives
from inspan.worker.fallback.hooks import body_of, run_body
from inspan.worker.fallback.tracing import AttentionCall


class TransformersDecoder:
    """Each of the model's `calls` to attention has a cache, in the order that they are made."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        model: Any,
        calls: Sequence[AttentionCall],
        after_layer: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.shard = Shard()
        self._model = model
        self._after_layer = after_layer
        self._body_output: Any = None
        # One rope serves all calls, so smaller heads are padded with zeros.
        self._head_size = size = 2 * math.ceil(max(call.head_size for call in calls) / 2)
        # The model turns its own queries and keys. Our rope has one position, which only scales.
        no_turn = rotary_table(None, size, 1, model.device)
        self.caching: list[PagedAttention] = []
        for call in calls:
            scale = torch.tensor([call.scale * math.sqrt(size)], device=model.device)
            rope = Rope(no_turn, None, None, scale)
            self.caching.append(PagedAttention(kernels, call.kv_heads, size, call.window, rope))

    def run_layers(
        self, step: Step, links: Collectives | None, incoming: Tensor | None, keep: Tensor | None
    ) -> Residual:
        blocks, rope_rows = iter(self.caching), torch.zeros_like(step.positions)

        def attend(
            _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
        ) -> Tensor:
            qkv = torch.cat([self._by_token(part) for part in (query, key, value)], dim=1)
            sinks = None if options.get("s_aux") is None else options["s_aux"].float()
            extras = HeadExtras(sinks=sinks, cap=float(options.get("softcap") or 0))
            mixed = next(blocks).attend(qkv.flatten(1).to(value.dtype), rope_rows, step, extras)
            self._after_layer()
            return mixed[None, :, :, : value.shape[3]].contiguous()

        self._body_output = run_body(
            self._model, attend, input_ids=step.tokens, position_ids=step.positions
        )
        hidden = self._body_output.last_hidden_state[0]
        return Residual(hidden if keep is None else hidden.index_select(0, keep))

    def logits(self, stream: Residual) -> Tensor:
        """Models scale or cap their logits, so the whole model runs, with its body answered for."""
        hidden, body = stream.total[None], body_of(self._model)
        self._body_output.last_hidden_state = hidden
        tokens = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
        body.forward = lambda *_, **__: self._body_output
        try:
            logits: Tensor = self._model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del body.forward
        return logits.contiguous()

    def _by_token(self, heads: Tensor) -> Tensor:
        """From [1, heads, tokens, size] to [tokens, heads, our head size]."""
        heads, missing = heads[0].transpose(0, 1), self._head_size - heads.shape[3]
        return pad(heads, (0, missing)) if missing else heads

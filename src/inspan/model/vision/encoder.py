"""The vision transformer that every tower has."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from inspan.model.vision.attention import attend, rotated
from inspan.model.vision.layers import ACTIVATIONS, Parts

CHUNK = 4096  # patches at a time, so that only the stream and the heads grow with the image


class Block(Protocol):
    def project(self, stream: Tensor) -> Tensor:
        """Each patch's queries, keys and values."""

    def add(self, stream: Tensor, attended: Tensor) -> None: ...


class Encoder:
    """Blocks have biases and layer norms, or if `llama_like`, gates and RMS norms instead."""

    def __init__(
        self,
        parts: Parts,
        llama_like: bool = False,
        joined_qkv: bool = False,
        make_block: Callable[[Parts], Block] | None = None,
    ) -> None:
        self._parts = parts
        make_block = make_block or (lambda own: _Block(own, llama_like, joined_qkv))
        self._blocks = [make_block(parts.of_layer(layer)) for layer in range(parts.spec.layers)]

    def __call__(
        self,
        grid: Tensor,
        angles: Tensor | None = None,
        tap: Callable[[int, Tensor], None] = lambda layer, grid: None,
    ) -> Tensor:
        """`grid` is [rows, columns, hidden]. One in float32 is overwritten.

        `tap` sees it after each layer.
        """
        spec = self._parts.spec
        stream = grid.float().flatten(0, 1)  # real towers' streams come near float16's limit
        shape = (len(stream), 3 * spec.heads, spec.hidden_size // spec.heads)
        heads = stream.new_empty(shape, dtype=self._parts.dtype)
        queries, keys, values = heads.chunk(3, 1)
        chunks = [slice(start, start + CHUNK) for start in range(0, len(stream), CHUNK)]
        for layer, block in enumerate(self._blocks):
            for chunk in chunks:
                heads[chunk] = block.project(stream[chunk]).view(-1, *shape[1:])
                if angles is not None:
                    turning = heads[chunk, : 2 * spec.heads]
                    turning.copy_(rotated(turning, angles[chunk]))
            for chunk in chunks:
                block.add(stream[chunk], attend(queries[chunk], keys, values).flatten(1))
                self._parts.on_progress()
            tap(layer, stream.view(grid.shape))
        return stream.view(grid.shape)


class _Block:
    def __init__(self, parts: Parts, llama_like: bool, joined_qkv: bool) -> None:
        hidden, width, bias = parts.spec.hidden_size, parts.spec.width, not llama_like
        norm = parts.rms_norm if llama_like else parts.layer_norm
        apart = dict.fromkeys(("vision_query", "vision_key", "vision_value"), hidden)
        self._mixer_norm = norm("vision_mixer_norm")
        self._qkv = parts.linear({"vision_qkv": 3 * hidden} if joined_qkv else apart, hidden, bias)
        self._output = parts.linear({"vision_attention_output": hidden}, hidden, bias)
        self._feed_forward_norm = norm("vision_feed_forward_norm")
        self._gate = parts.linear({"vision_gate": width}, hidden, bias) if llama_like else None
        self._up = parts.linear({"vision_up": width}, hidden, bias)
        self._activation = ACTIVATIONS[parts.spec.activation]
        self._down = parts.linear({"vision_down": hidden}, width, bias)

    def project(self, stream: Tensor) -> Tensor:
        return self._qkv(self._mixer_norm(stream))

    def add(self, stream: Tensor, attended: Tensor) -> None:
        stream += self._output(attended)
        x = self._feed_forward_norm(stream)
        if self._gate:
            stream += self._down(self._activation(self._gate(x)) * self._up(x))
        else:
            stream += self._down(self._activation(self._up(x)))

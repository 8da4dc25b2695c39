"""A delta net's small weights, and where the parts of its input lie."""

from typing import NamedTuple

from torch import Tensor


class DeltaWeights(NamedTuple):
    """A token's input is [queries, keys, values, output gates, write gates, decay gates].

    The first three are the convolution's channels. The last two have one number a value head.
    Every tensor here is in float32.
    """

    key_heads: int
    key_size: int
    filters: Tensor  # [taps, channels], with the newest token's last
    log_rates: Tensor  # of each value head's decay
    decay_bias: Tensor
    gain: Tensor  # of the norm on each value head's output
    eps: float
    sigmoid_gate: bool = False  # on the output, in place of SiLU

    @property
    def value_heads(self) -> int:
        return len(self.log_rates)

    @property
    def value_size(self) -> int:
        return len(self.gain)

    @property
    def output_eps(self) -> float:
        """Queries are not divided by √(key size): this has the same effect, with no underflow."""
        return self.eps * self.key_size

    def state_shapes(self, drafts: int) -> list[tuple[int, ...]]:
        """Of one cell of a `LayerState`. Records are padded so that loads can be 16 bytes wide."""
        taps, channels = self.filters.shape
        return [
            (taps + drafts, channels),
            (self.value_heads, self.key_size, self.value_size),
            (self.value_heads, drafts, self.key_size + self.value_size + 4),
        ]

    @property
    def sizes(self) -> dict[str, int]:
        """As the Triton kernels name them."""
        channels = self.filters.shape[1]
        return {
            "KEY_HEADS": self.key_heads,
            "VALUE_HEADS": self.value_heads,
            "KEY_SIZE": self.key_size,
            "VALUE_SIZE": self.value_size,
            "CHANNELS": channels,
            "WIDTH": channels + self.value_heads * (self.value_size + 2),
        }

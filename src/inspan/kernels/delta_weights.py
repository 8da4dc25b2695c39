"""A delta net's small weights, and where the parts of its input lie."""

from typing import NamedTuple

from torch import Tensor

from inspan.kernels.norm import Norm


class DeltaWeights(NamedTuple):
    """A token's input is [queries, keys, values, output gates, write gates, decay gates].

    The first three are the convolution's channels. The last two have one number a value head.
    """

    key_heads: int
    key_size: int
    filters: Tensor  # [taps, channels], with the newest token's last
    log_rates: Tensor  # [value heads], in float32
    decay_bias: Tensor  # likewise
    norm: Norm  # of each value head's output

    @property
    def value_heads(self) -> int:
        return len(self.log_rates)

    @property
    def value_size(self) -> int:
        return len(self.norm.weight)

    @property
    def sizes(self) -> dict[str, int]:
        """As the Triton kernels name them."""
        return {
            "KEY_HEADS": self.key_heads,
            "VALUE_HEADS": self.value_heads,
            "KEY_SIZE": self.key_size,
            "VALUE_SIZE": self.value_size,
        }

"""Mamba-2's small weights, where the parts of its input lie, and what it keeps of a sequence."""

from typing import NamedTuple

from torch import Tensor


class MambaState(NamedTuple):
    """Each sequence has one cell, which a step changes in place. Zeros mean that it is new.

    `memory` stays at the last token that was no draft, and the next step runs those that held
    again, from their inputs. These lie in two rings, with position p in row p % their length. A
    ring has room for two steps' drafts, so a decoding row replaces only rows that it does not read.
    """

    recent: Tensor  # [cells, taps + 2 × drafts, channels]
    memory: Tensor  # [cells, heads, key size, value size]
    recent_steps: Tensor  # [cells, taps + 2 × drafts, heads], which only drafts write


class MambaWeights(NamedTuple):
    """A token's input is [queries, keys, values, output gates, time steps].

    Those are the paper's C, B, x, z and Δ. The first three are the convolution's channels, and the
    last has one number a head. Every tensor here is in float32.
    """

    key_heads: int  # the groups
    key_size: int
    filters: Tensor  # [taps, channels], with the newest token's last
    filter_bias: Tensor
    log_rates: Tensor  # of each head's decay
    step_bias: Tensor
    skip: Tensor  # how much of its own value each head adds to its output
    gain: Tensor  # [heads × value size], of the norm on each group's output
    eps: float

    @property
    def value_heads(self) -> int:
        return len(self.log_rates)

    @property
    def value_size(self) -> int:
        return len(self.gain) // self.value_heads if self.value_heads else 0

    def state_shapes(self, drafts: int) -> list[tuple[int, ...]]:
        """Of one cell of a `MambaState`."""
        taps, channels = self.filters.shape
        return [
            (taps + 2 * drafts, channels),
            (self.value_heads, self.key_size, self.value_size),
            (taps + 2 * drafts, self.value_heads),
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
            "WIDTH": channels + len(self.gain) + self.value_heads,
        }

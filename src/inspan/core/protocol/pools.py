"""The cache's pools: what each keeps of a sequence, and how much there is of everything."""

from typing import ClassVar, get_args

import msgspec

from inspan.core.protocol.tiers import Tiers


class Full(msgspec.Struct, frozen=True, tag=True):
    """A page for every few tokens."""

    name: ClassVar[str] = "pages"
    in_place: ClassVar[bool] = False


class Window(msgspec.Struct, frozen=True, tag=True):
    """Only the pages of the last `tokens` tokens."""

    name: ClassVar[str] = "window_pages"
    in_place: ClassVar[bool] = False
    tokens: int

    def span(self, page_size: int) -> int:
        """The most pages that one token's window lies on."""
        return -(-(self.tokens - 1) // page_size) + 1


class State(msgspec.Struct, frozen=True, tag=True):
    """One page for the whole sequence, which every step changes in place."""

    name: ClassVar[str] = "states"
    in_place: ClassVar[bool] = True


Keeps = Full | Window | State
POOL_NAMES: tuple[str, ...] = tuple(kind.name for kind in get_args(Keeps))


class Pool(msgspec.Struct, frozen=True):
    """Layers that keep the same thing share one, so a page's number holds for all of them."""

    keeps: Keeps
    size: int


class StepLimits(msgspec.Struct, frozen=True, tag=True):
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    whole_image: int = 0  # if a step must take an image whole: the most tokens that one has
    graph_tokens: int = 0  # the most in a graph that takes prompts; 0 for no graphs at all
    drafts: int = 0  # the most in a row
    has_unlike_stages: bool = False  # in their activations' type, so they exchange float32
    ample_tokens: int = 0  # past which a step's time grows about in proportion; 0 if not known

    @property
    def decoded_tokens(self) -> int:
        """The most in a step that only decodes. In a larger one no draft pays."""
        slots = self.max_num_seqs
        return min(slots * (1 + self.drafts), max(slots, 128), self.max_num_batched_tokens)

    @property
    def free_pages(self) -> int:
        """That take no longer to compute than one more step does: on a GPU, half a graph."""
        return self.graph_tokens // 2 // self.page_size


class Capacity(StepLimits, frozen=True, tag=True, kw_only=True):
    """What the settings came to on the actual devices."""

    pools: tuple[Pool, ...]  # the first is always Full, as its pages name the prefixes
    tiers: Tiers | None = None

    @property
    def pages(self) -> int:
        return self.pools[0].size


class Memory(msgspec.Struct, frozen=True):
    """A device's bytes, measured after the largest step."""

    is_gpu: bool
    is_hosts: bool  # a CPU's or an integrated GPU's, which the rest of the machine needs too
    total: int
    free: int
    taken: int  # by this rank
    sharers: int = 1  # ranks on the device


class Costs(msgspec.Struct, frozen=True, tag=True):
    """A rank's report, from which the engine sizes the pools."""

    memory: Memory
    page_bytes: list[tuple[Keeps, int]]
    image_bytes: int = 0  # to be left free for the vision tower
    spare_bytes: int = 0  # that a spare would take, or 0 if the rank has no keeper
    host_free: int = 0  # bytes of its machine's memory
    layout: str = ""  # which part of the model its pages are of, and how they lie
    offloads_more: bool = False  # whether weights would make way for a longer context

"""The scheduler's record of one request."""

import hashlib
from array import array
from dataclasses import dataclass, field

from inspan.core.model.vision import Image
from inspan.core.protocol.request import Request, TokenLogprobs
from inspan.scheduler.drafts import Record
from inspan.scheduler.tiers.tier import Fetch

NO_SLOT = -1


@dataclass(eq=False, slots=True)
class PromptWork:
    """What is worked out once for all the choices of a prompt."""

    hashes: list[bytes] = field(default_factory=list)
    scores: list[TokenLogprobs] = field(default_factory=list)  # from its second token on


class Sequence:
    """Positions below `computed` are in the cache, and those below `planned` will be.

    `tokens` holds only what the engine has seen. While steps are in flight `planned` can pass its
    end, because the worker feeds each sampled token back by itself.
    """

    def __init__(
        self, request: Request, arrival: int, keeps_images_whole: bool, work: PromptWork
    ) -> None:
        self.request = request
        self.turn = request.priority, arrival  # the lowest is admitted first and preempted last
        self.work = work
        self.adapter_digest = request.adapter.digest if request.adapter else b""
        self.tokens = request.prompt + request.output
        self.final_length = len(request.prompt) + request.max_tokens
        self.computed = 0
        self.planned = 0
        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.granted = 0  # how many of the pages the worker has been told of
        self.known = 0  # and how many of the tokens
        self.cached_tokens = 0
        # Why it was last not admitted. These are cheap to check, unlike a prefix.
        self.awaited: tuple[Sequence, int] | None = None  # another, and a position of it
        self.claims: list[int] = []  # on each pool
        self.fetch: Fetch | None = None  # from a lower tier
        self.fetches = 0  # since it last ran
        # Once it decodes: before and after its last step that has ended.
        self.records: tuple[Record, Record] | None = None
        self.preempted = bool(request.output)
        self.paused = False
        self.ended = False
        self.owes_scores = request.sampling.prompt_logprobs is not None and not request.output
        self.unsent_images: list[Image] = []
        self._whole_images = request.images if keeps_images_whole else ()
        self._output_hashes: list[bytes] = []

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed

    @property
    def has_begun(self) -> bool:
        """Whether the worker knows of it. It holds a slot and pages from its admission on."""
        return self.granted > 0

    @property
    def awaits_prefix(self) -> bool:
        """From a lower tier, or from another sequence."""
        if self.fetch and self.fetch.is_awaited:
            return True
        other, position = self.awaited or (None, 0)
        return other is not None and bool(other.pages) and other.computed < position

    @property
    def lacks_scores(self) -> bool:
        return self.owes_scores and len(self.work.scores) < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: those whose logits are not needed."""
        return len(self.work.scores) if self.lacks_scores else len(self.tokens) - 1

    def is_sibling(self, request: Request) -> bool:
        own = self.request
        return (
            own.prompt == request.prompt
            and (own.cache_salt, own.images) == (request.cache_salt, request.images)
            and own.adapter == request.adapter
            and own.sampling.prompt_logprobs == request.sampling.prompt_logprobs
        )

    def last_cut(self, position: int) -> int:
        """The last place up to `position` at which a step may end."""
        for image in self._whole_images:
            if image.start < position < image.stop:
                return image.start
        return position

    def least_chunk(self, position: int) -> int:
        """The fewest tokens that a step from `position` can compute."""
        for image in self._whole_images:
            if image.start == position:
                return image.stop - position
        return 1

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Names a full page by its adapter, and every token and image up to its end.

        The hash is cryptographic because a collision would show one user another's context.
        """
        shared, own = self.work.hashes, self._output_hashes
        while (known := len(shared) + len(own)) <= index:
            start = known * page_size
            parent = (own or shared)[-1] if known else self._root_hash()
            content = array("i", self.tokens[start : start + page_size]).tobytes()
            for image in self.request.images:
                if start <= image.start < start + page_size:
                    content += image.start.to_bytes(4, "little") + image.digest
            hashes = shared if start + page_size <= len(self.request.prompt) else own
            hashes.append(hashlib.sha256(parent + content).digest())
        return shared[index] if index < len(shared) else own[index - len(shared)]

    def _root_hash(self) -> bytes:
        """Of another function than pages' hashes, so that no salt can stand in for a prefix."""
        return hashlib.blake2s(self.request.cache_salt.encode(), key=self.adapter_digest).digest()

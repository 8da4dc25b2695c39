"""The scheduler's record of one request."""

import hashlib
from array import array

from inspan.core.request import Request, TokenLogprobs
from inspan.core.vision import Image

NO_SLOT = -1


class Sequence:
    """Positions below `computed` are in the cache, and those below `planned` will be.

    `tokens` holds only what the engine has seen. While steps are in flight `planned` can pass its
    end, because the worker feeds each sampled token back by itself.
    """

    __slots__ = (
        "_hashes",
        "_whole_images",
        "cached_tokens",
        "computed",
        "ended",
        "final_length",
        "granted",
        "pages",
        "paused",
        "planned",
        "preempted",
        "prompt_scores",
        "request",
        "slot",
        "tokens",
        "unsent_images",
    )

    def __init__(self, request: Request, keeps_images_whole: bool) -> None:
        self.request = request
        self.tokens = request.prompt + request.output
        self.final_length = len(request.prompt) + request.max_tokens
        self.computed = 0
        self.planned = 0
        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.granted = 0  # how many of the pages the worker has been told of
        self.cached_tokens = 0
        self.preempted = bool(request.output)
        self.paused = False
        self.ended = False
        is_scored = request.sampling.prompt_logprobs is not None and not request.output
        self.prompt_scores: list[TokenLogprobs] | None = [] if is_scored else None  # until sent
        self.unsent_images: list[Image] = []
        self._whole_images = request.images if keeps_images_whole else ()
        self._hashes: list[bytes] = []

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: those whose logits are not needed."""
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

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
        """Names a full page by every token and image up to its end.

        The hash is cryptographic because a collision would show one user another's context.
        """
        while len(self._hashes) <= index:
            start = len(self._hashes) * page_size
            parent = self._hashes[-1] if self._hashes else _root_hash(self.request.cache_salt)
            content = array("i", self.tokens[start : start + page_size]).tobytes()
            for image in self.request.images:
                if start <= image.start < start + page_size:
                    content += image.start.to_bytes(4, "little") + image.digest
            self._hashes.append(hashlib.sha256(parent + content).digest())
        return self._hashes[index]


def _root_hash(salt: str) -> bytes:
    """Of another function than pages' hashes, so that no salt can stand in for a prefix."""
    return hashlib.blake2s(salt.encode()).digest()

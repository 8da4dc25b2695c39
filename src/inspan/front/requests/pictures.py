"""Fetching, decoding and resizing the images of conversations, away from the event loop."""

import asyncio
import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from inspan.core.errors import RequestError
from inspan.core.limits import which_limit
from inspan.core.settings import Settings
from inspan.front.model.served_model import ServedModel
from inspan.front.requests.image_urls import Fetcher, is_data_url, read_data_url, require_size
from inspan.front.requests.prompts import PromptTooLong, countable_tokens
from inspan.text.content import Part
from inspan.text.images import Picture

_THREADS = 4
_RECENT_BYTES = 256 << 20


class _Recent:
    """Each turn of a chat brings all its earlier images again."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[bytes, tuple[Picture, int]] = OrderedDict()
        self._room = _RECENT_BYTES
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Picture | None:
        with self._lock:
            if key not in self._pictures:
                return None
            self._pictures.move_to_end(key)
            return self._pictures[key][0]

    def add(self, key: bytes, picture: Picture, size: int) -> None:
        with self._lock:
            if key not in self._pictures:
                self._pictures[key] = picture, size
                self._room -= size
            while self._room < 0:
                self._room += self._pictures.popitem(last=False)[1][1]


class PictureLoader:
    """Its threads are its own, so a queue of images holds up no text."""

    def __init__(self, settings: Settings) -> None:
        self._max_images = settings.max_images
        self._limits = settings.request_limits
        self._fetcher = Fetcher(settings.allowed_media_domains, self._limits)
        self._threads = ThreadPoolExecutor(_THREADS, "inspan-images")
        self._turns = asyncio.Semaphore(_THREADS)  # or each waiting request would hold pixels
        fetchers = max(1, self._limits.queued_bytes // self._limits.body_bytes)
        self._fetching = asyncio.Semaphore(fetchers)  # a small body can name large files
        self._recent = _Recent()

    async def load(
        self, model: ServedModel, context: int, prompts: Sequence[list[Part]], owner: int
    ) -> None:
        """Put its picture in each image part of each prompt."""
        if not any(prompts):
            return
        self._require_allowed(model, max(map(len, prompts)))
        fetches = any(_is_remote(part["image"]) for parts in prompts for part in parts)
        async with self._fetching if fetches else contextlib.nullcontext():
            await self._fetch(prompts)
            await self._prepare_all(model, context, prompts, owner)

    async def _prepare_all(
        self, model: ServedModel, context: int, prompts: Sequence[list[Part]], owner: int
    ) -> None:
        held = 0
        async with self._turns:
            for parts in prompts:
                tokens = 0
                for number, part in enumerate(parts, 1):
                    with _blaming(number):
                        part["image"] = picture = await asyncio.wrap_future(
                            self._threads.submit(self._prepare, model, part["image"], owner)
                        )
                    tokens += picture.tokens
                    held += _size(picture)
                    if tokens > countable_tokens(context):
                        raise PromptTooLong(context, f"its first {number} images take {tokens:,}")
                    if held > self._limits.request_bytes:
                        raise _too_many(self._limits.request_bytes, "of pixels", "queued_bytes")

    def _require_allowed(self, model: ServedModel, count: int) -> None:
        if not self._max_images:
            problem = "Images are off, by --limit-mm-per-prompt or --language-model-only."
        elif model.images is None:
            problem = "This model takes only text. Leave the images out, or serve a vision model."
        elif count > self._max_images:
            problem = f"The prompt has {count} images, and --limit-mm-per-prompt allows "
            problem += f"{self._max_images}."
        else:
            return
        raise RequestError(problem, "messages")

    async def _fetch(self, prompts: Sequence[list[Part]]) -> None:
        """What is fetched may come to as much as could have been sent."""
        fetched = 0
        for parts in prompts:
            for number, part in enumerate(parts, 1):
                if _is_remote(url := part["image"]):
                    with _blaming(number):
                        part["image"] = await self._fetcher.fetch(url)
                    fetched += len(part["image"])
                    if fetched > self._limits.body_bytes:
                        raise _too_many(self._limits.body_bytes, "to fetch", "body_bytes")

    def _prepare(self, model: ServedModel, source: Any, owner: int) -> Picture:
        assert model.images
        if isinstance(source, str):
            source = read_data_url(source)
        if not isinstance(source, bytes):
            return model.images.prepare(source, self._limits.image_pixels)
        require_size(len(source), self._limits)
        # A quick answer would tell one API key that another has sent this image.
        key = b"%d:" % owner + hashlib.sha256(source).digest()
        picture = self._recent.get(key) or model.images.prepare(source, self._limits.image_pixels)
        self._recent.add(key, picture, _size(picture))
        return picture


def _is_remote(source: object) -> bool:
    return isinstance(source, str) and not is_data_url(source)


def _size(picture: Picture) -> int:
    return sum(len(tile.pixels) for tile in picture.tiles)


def _too_many(size: int, what: str, limit: str) -> RequestError:
    message = f"The images come to over {size:,} bytes {what}. Send fewer. {which_limit(limit)}"
    return RequestError(message, "messages")


@contextlib.contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Image {number} cannot be used. {error}", "messages") from None

"""What these routes share: their common fields, their limits, and running a job."""

import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from inspan.core.errors import RequestError
from inspan.core.limits import which_limit
from inspan.front.pooling.params import PoolingParams, Side, Truncation
from inspan.front.pooling.pooler import Batch, Pooler, PoolingJob
from inspan.front.pooling.vectors import Vectors
from inspan.front.requests.prompts import Priority
from inspan.server.body import Body, Label
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_BYTES_A_VALUE = 48  # as a float32, and twice as JSON while the reply is put together
_INLINE_VALUES = 1 << 14


class PoolingBody(Body, kw_only=True):
    unsupported: ClassVar[Mapping[str, Collection[object]]] = {
        "messages": (),
        "normalize": (),
        "chat_template": (),
        "mm_processor_kwargs": ({},),
    }
    harmless: ClassVar[Collection[str]] = ("user",)

    model: str = ""
    use_activation: bool | None = None
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Side = "right"
    prompt_name: str | None = None
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    request_id: Label = ""
    cache_salt: Label = ""
    priority: Priority = 0

    def pooler(self, service: Service, field: str, count: int, characters: int) -> Pooler:
        """For so many inputs, whose characters count once for each time that they are tokenised."""
        names = set(PoolingParams.__struct_fields__) & set(self.__struct_fields__)
        params = PoolingParams(**{name: getattr(self, name) for name in names})
        pooler = Pooler(service.front, params, field, self.cache_salt, self.priority)
        most = service.limits.texts
        if not 0 < count <= most:
            message = f"`{field}` has {count:,} entries, and may have 1 to {most:,}."
            raise RequestError(f"{message} {which_limit('texts')}", field)
        added = len(self.instruction or "") + len(str(self.chat_template_kwargs or ""))
        service.backlog.require_batch(characters + count * added, 1, field)
        return pooler


def as_inputs(given: str | list[Any]) -> tuple[Sequence[str | list[int]], int]:
    """The texts or lists of token ids, and their size."""
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    try:
        inputs = msgspec.convert([given] if is_one else given, list[str | list[int]])
    except msgspec.ValidationError:
        message = "`input` must be a string, a list of token ids, or a list of either."
        raise RequestError(message, "input") from None
    return inputs, sum(map(len, inputs))


async def answer(
    service: Service,
    exchange: Exchange,
    body: PoolingBody,
    id_prefix: str,
    make_batch: Callable[[], Batch],
    describe: Callable[[Vectors], dict[str, object]],
) -> None:
    """Runs the batch. `describe` gives the reply's own fields."""

    def whole() -> PoolingJob:
        batch = make_batch()
        return batch.job(0, batch.count)

    job = await exchange.prepare(whole)
    values = len(job.tokens) * job.head.width
    checked, size = service.backlog.fit(job.checked), values * _BYTES_A_VALUE
    service.backlog.hold(size)
    try:
        with service.generate(checked, False, exchange.owner) as generation:
            await generation.whole()
        tokens = job.prompt_tokens
        reply = {
            "id": f"{id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": service.model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }
        own = await exchange.prepare(
            lambda: describe(job.results(generation)), is_large=values > _INLINE_VALUES
        )
        await exchange.send_json(reply | own)
    finally:
        service.backlog.release(size)

"""`/v1/messages` and `/v1/messages/count_tokens`."""

import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from inspan.core.errors import RequestError
from inspan.front.requests.completion import Completion, Delta, Generation
from inspan.server.anthropic.blocks import sealed
from inspan.server.anthropic.body import CountTokensBody, MessagesBody
from inspan.server.chat.answer import Answer, Part, Step
from inspan.server.chat.turn import Turn, open_turns
from inspan.server.endpoint import Route
from inspan.server.exchange import Exchange, named_event
from inspan.server.service import Service

Json = dict[str, Any]
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Reply:
    def __init__(self, service: Service, body: MessagesBody, turn: Turn) -> None:
        self._service = service
        self._body = body
        length, limit = len(turn.prompt.tokens), service.front.capacity.max_model_len
        if length >= limit:  # in the words that make Claude Code compact its history
            message = f"prompt is too long: {length} tokens > {limit - 1} maximum"
            raise RequestError(message, "messages")
        self._omits = body.thinking is not None and body.thinking.display == "omitted"
        self._room = limit - length
        self._job = service.check(turn.steer(body.job()))
        self._answer = Answer(turn, call_id_prefix="toolu")

    async def send(self, exchange: Exchange) -> None:
        with self._service.generate(self._job, self._body.stream, exchange.owner) as generation:
            if self._body.stream:
                await self._stream(exchange, generation)
                return
            (delta,) = await generation.whole()
        self._answer.absorb(delta)
        content = [_block(part, part.text, self._omits) for part in self._answer.parts]
        message = self._message(generation.completions[0]) | {"content": content}
        await exchange.send_json(message | self._ending(delta))

    async def _stream(self, exchange: Exchange, generation: Generation) -> None:
        (completion,) = generation.completions
        await generation.accepted()
        await exchange.start_events()
        has_begun = False
        async for deltas in generation.deltas():
            for delta in deltas:
                events = [] if has_begun else [self._start(completion)]
                has_begun = True
                for step in self._answer.absorb(delta):
                    events += _events(step, self._omits)
                if delta.finish_reason:
                    ending = {"delta": self._ending(delta), "usage": _usage(completion)}
                    events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
                if events:
                    is_last = delta.finish_reason is not None
                    await exchange.send_events(b"".join(map(named_event, events)), is_last)

    def _start(self, completion: Completion) -> Json:
        return {"type": "message_start", "message": self._message(completion)}

    def _message(self, completion: Completion) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._service.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(completion),
        }

    def _ending(self, last: Delta) -> Json:
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        if last.finish_reason == "stop":
            reason = "tool_use" if self._answer.calls else "end_turn"
        elif self._body.max_tokens <= self._room:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _events(step: Step, omits: bool) -> Iterator[Json]:
    action, part, text = step
    if action == "open":
        block = _block(part, "", omits)
        yield {"type": "content_block_start", "index": part.index, "content_block": block}
    elif action == "grow":
        if part.kind != "reasoning" or not omits:
            yield _block_delta(part, *_DELTAS[part.kind], text)
    else:
        if part.kind == "reasoning":
            yield _block_delta(
                part, "signature_delta", "signature", _block(part, part.text, omits)["signature"]
            )
        yield {"type": "content_block_stop", "index": part.index}


def _block_delta(part: Part, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}


def _block(part: Part, text: str, omits: bool) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        signature = text and (sealed(text) if omits else _SIGNATURE)
        return {"type": "thinking", "thinking": "" if omits else text, "signature": signature}
    try:
        arguments = msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):  # not begun yet, or cut short
        arguments = {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}


def _usage(completion: Completion) -> Json:
    """Anthropic's `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": len(completion.request.prompt) - completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": completion.cached_tokens,
        "output_tokens": len(completion.tokens),
    }


async def create_message(service: Service, exchange: Exchange) -> None:
    """Answers a conversation, in the form of Anthropic's Messages API."""
    body = await exchange.parse(MessagesBody)
    turn = await _turn(service, exchange, body)
    reply = await exchange.prepare(lambda: _Reply(service, body, turn))
    await reply.send(exchange)


async def count_tokens(service: Service, exchange: Exchange) -> None:
    """How many tokens the conversation's prompt has."""
    turn = await _turn(service, exchange, await exchange.parse(CountTokensBody))
    await exchange.send_json({"input_tokens": len(turn.prompt.tokens)})


async def _turn(service: Service, exchange: Exchange, body: CountTokensBody) -> Turn:
    service.require_messages(len(body.messages), "messages")
    chat = await exchange.prepare(body.chat)
    service.require_messages(len(chat.messages), "messages")  # each tool result has become one
    (turn,) = await open_turns(service, exchange, lambda: [chat])
    return turn


ROUTES = [
    Route("POST", "/v1/messages", create_message, MessagesBody),
    Route("POST", "/v1/messages/count_tokens", count_tokens, CountTokensBody),
]

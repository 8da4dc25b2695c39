"""One response as it is made: its object, and the events that tell of each change."""

import itertools
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from inspan.front.requests.completion import Completion, Delta
from inspan.server.chat.answer import Answer, Part, Step
from inspan.server.chat.turn import Turn
from inspan.server.openai.logprobs import TokenNames, chat_logprobs
from inspan.server.openai.responses.body import ResponsesBody
from inspan.server.openai.responses.items import Item
from inspan.server.openai.responses.tools import CUSTOM_INPUT, SEARCH, Offer
from inspan.server.service import Service
from inspan.text.conversation import parsed_arguments

Json = dict[str, Any]
_ECHOED = (
    *("background", "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "store", "temperature", "text", "tool_choice"),
    *("tools", "top_logprobs", "top_p", "truncation"),
)
# For each type of item: its id's prefix, the name of its events, and the key of its text.
_ITEM_TYPES = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", ""),  # which has no events of its own
}


def response_of_item(item_id: str) -> str:
    """An item's id is its prefix, its response's digits and its index."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class Response:
    def __init__(
        self, service: Service, body: ResponsesBody, turn: Turn, offers: Mapping[str, Offer]
    ) -> None:
        self._digits = uuid.uuid4().hex
        self.id = f"resp_{self._digits}"
        self._answer = Answer(turn)
        self._offers = offers
        self._has_summary = body.reasoning.summary not in (None, "none")
        self._names = TokenNames(service.front.model.tokenizer, as_ids=False)
        self._numbers = itertools.count()
        self._logprobs: list[object] = []
        self.output: list[Item] = []
        self.object: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "queued" if body.background else "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self.output,
            "usage": None,
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def begin(self) -> list[Json]:
        created = self._event("created", response=self.object | {"output": []})
        self.object["status"] = "in_progress"
        return [created, self._event("in_progress", response=self.object | {"output": []})]

    def absorb(self, delta: Delta, completion: Completion) -> list[Json]:
        logprobs: Any = []
        if delta.logprobs:
            logprobs = chat_logprobs(self._names, delta.tokens, delta.logprobs)["content"]
            self._logprobs += logprobs
        events: list[Json] = []
        steps = self._answer.absorb(delta)
        for step in steps:
            if step.action == "open":
                events += self._open(step.part)
            elif step.action == "grow":
                events += self._grow(step, logprobs)
            else:
                is_cut = delta.finish_reason == "length" and step is steps[-1]
                events += self._close(
                    step.part, completion, "incomplete" if is_cut else "completed"
                )
        if delta.finish_reason:
            events.append(self._finish(completion))
        return events

    def stop(self, status: str, error: Json | None = None) -> Json:
        """Ends it early, as `failed` or `cancelled`."""
        if self.output and self.output[-1]["status"] == "in_progress":
            self.output[-1] = self._item(self._answer.parts[-1], "incomplete", [])
        self.object |= {"status": status, "error": error}
        return self._event("failed" if error else "incomplete", response=self.object)

    def _open(self, part: Part) -> Iterator[Json]:
        item = self._item(part, "in_progress", [])
        self.output.append(item)
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._event_in(part, "content_part.added", part=_content(part, "", []))
        yield from self._summary_event(part, "part.added", part=_summary(""))

    def _grow(self, step: Step, logprobs: list[object]) -> Iterator[Json]:
        kind = self.output[step.part.index]["type"]
        if kind not in (
            "custom_tool_call",
            "tool_search_call",
        ):  # whose input is known once its JSON is whole
            extra = {"logprobs": logprobs} if kind == "message" else {}
            name = f"{_ITEM_TYPES[kind][1]}.delta"
            yield self._event_in(step.part, name, delta=step.text, **extra)
        yield from self._summary_event(step.part, "text.delta", delta=step.text)

    def _close(self, part: Part, completion: Completion, status: str) -> Iterator[Json]:
        logprobs = self._logprobs
        if logprobs:
            logprobs = logprobs[self._answer.reasoning_tokens(completion.tokens) :]
        item = self.output[part.index] = self._item(part, status, logprobs)
        _, name, key = _ITEM_TYPES[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._event_in(part, f"{name}.delta", delta=item[key])
        if part.kind == "call" and name:
            yield self._event_in(part, f"{name}.done", name=item["name"], **{key: item[key]})
        elif name:
            (content,) = item["content"]
            extra = {"logprobs": logprobs} if part.kind == "text" else {}
            yield self._event_in(part, f"{name}.done", text=content[key], **extra)
            yield self._event_in(part, "content_part.done", part=content)
        for summary in item.get("summary", ()):
            yield from self._summary_event(part, "text.done", text=summary["text"])
            yield from self._summary_event(part, "part.done", part=summary)
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _finish(self, completion: Completion) -> Json:
        prompt, output = len(completion.request.prompt), len(completion.tokens)
        reasoning = self._answer.reasoning_tokens(completion.tokens)
        self.object["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": completion.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        }
        if completion.finish_reason == "stop":
            self.object |= {"status": "completed", "completed_at": int(time.time())}
        else:
            details = {"reason": "max_output_tokens"}
            self.object |= {"status": "incomplete", "incomplete_details": details}
        return self._event(self.object["status"], response=self.object)

    def _item(self, part: Part, status: str, logprobs: list[object]) -> Item:
        text = "" if status == "in_progress" else part.text
        content = [] if status == "in_progress" else [_content(part, text, logprobs)]
        item: Item
        if part.kind == "text":
            item = {"type": "message", "role": "assistant", "content": content}
        elif part.kind == "reasoning":
            summary = [_summary(text)] if content and self._has_summary else []
            item = {"type": "reasoning", "summary": summary, "content": content}
        else:
            item = self._call(part, text)
        prefix = _ITEM_TYPES[item["type"]][0]
        return {"id": f"{prefix}_{self._digits}_{part.index}", **item, "status": status}

    def _call(self, part: Part, arguments: str) -> Item:
        offer = self._offers.get(part.name)
        call = {"call_id": part.call_id, "name": offer.name if offer else part.name}
        if offer and offer.namespace:
            call["namespace"] = offer.namespace
        if offer and offer.kind == SEARCH:
            asked = {"execution": "client", "arguments": parsed_arguments(arguments)}
            return {"type": "tool_search_call", "call_id": part.call_id, **asked}
        if offer and offer.kind == "custom":
            text = parsed_arguments(arguments).get(CUSTOM_INPUT, arguments)
            return {"type": "custom_tool_call", **call, "input": str(text)}
        return {"type": "function_call", **call, "arguments": arguments}

    def _summary_event(self, part: Part, kind: str, /, **fields: object) -> Iterator[Json]:
        if part.kind == "reasoning" and self._has_summary:
            place = {"item_id": self.output[part.index]["id"], "output_index": part.index}
            yield self._event(f"reasoning_summary_{kind}", **place, summary_index=0, **fields)

    def _event_in(self, part: Part, kind: str, /, **fields: object) -> Json:
        if part.kind != "call":
            fields["content_index"] = 0
        item_id = self.output[part.index]["id"]
        return self._event(kind, item_id=item_id, output_index=part.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _content(part: Part, text: str, logprobs: list[object]) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

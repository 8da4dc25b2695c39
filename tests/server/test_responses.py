"""OpenAI's Responses API, through its SDK."""

import contextlib
import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from inspan import RequestError
from inspan.core.limits import Limits
from inspan.server.errors import HttpError
from inspan.server.openai.responses.history import References
from inspan.server.openai.responses.store import Store, Stored
from tests.scripted_model import CONTEXT, cue, write_scripted_model
from tests.server.scripts import CITIES, SCHEMA, WEATHER, asking
from tests.server.support import USER, chat
from tests.serving import MODEL, serving, wait_until
from tests.templates import source

RESPONSES = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
ENDLESS = {"input": "Go", "max_output_tokens": 100_000, "ignore_eos": True}


def create(server, input, **fields):
    return server.client.responses.create(input=input, **{"model": MODEL} | fields)


def test_a_response_equals_the_chat_completion(server):
    expected = chat(server, [{"role": "system", "content": "Be brief."}, USER], max_tokens=20)
    fields = {"input": USER["content"], "instructions": "Be brief.", "temperature": 0}
    with server.client.responses.stream(model=MODEL, **fields, top_logprobs=1) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert text == response.output_text == expected.choices[0].message.content
    assert response.usage.total_tokens == expected.usage.total_tokens
    assert "".join(one.token for one in response.output[0].content[0].logprobs).startswith(text)
    assert server.client.responses.retrieve(response.id).output_text == text


@pytest.mark.parametrize(
    "asking_for_it",
    [{"reasoning": {"summary": "auto"}}, {"extra_headers": {"User-Agent": "ai/6 ai-sdk/openai/3"}}],
)
def test_a_summary_is_the_whole_reasoning(scripted, asking_for_it):
    events = list(create(scripted, [asking("answer")], stream=True, **asking_for_it))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    for kind in ("reasoning_summary_text", "reasoning_text"):
        deltas = (event.delta for event in events if event.type == f"response.{kind}.delta")
        assert "".join(deltas) == "It is cold."
    assert [part.text for part in events[-1].response.output[0].summary] == ["It is cold."]
    assert create(scripted, [asking("answer")]).output[0].summary == []


def test_the_input_is_counted_and_listed_until_the_response_is_deleted(scripted):
    responses, texts = scripted.client.responses, ["a", "b", "c", "d", cue("answer")]
    items = [{"role": ("user", "assistant")[i % 2], "content": one} for i, one in enumerate(texts)]
    first = create(scripted, items, tools=[TOOL])
    counted = responses.input_tokens.count(model=MODEL, input=items, tools=[TOOL])
    assert counted.input_tokens == first.usage.input_tokens
    for order, expected in (("asc", texts), ("desc", texts[::-1])):
        pages = responses.input_items.list(first.id, limit=2, order=order)
        assert len(pages.data) == 2 and [item.content[0].text for item in pages] == expected
    with pytest.raises(openai.BadRequestError, match="after"):
        responses.input_items.list(first.id, after="nothing")
    second = create(scripted, "And?", previous_response_id=first.id)
    responses.delete(first.id)
    for call in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            call(first.id)
    later = responses.input_tokens.count(model=MODEL, input="So?", previous_response_id=second.id)
    assert later.input_tokens > second.usage.input_tokens


def test_deleting_stops_a_response_in_the_background(tiny_server):
    responses = tiny_server.client.responses
    running = responses.create(model="tiny", background=True, extra_body=ENDLESS)
    assert [item.content[0].text for item in responses.input_items.list(running.id)] == ["Go"]
    responses.delete(running.id)
    assert tiny_server.status()["open_requests"] == 0
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(running.id)


def test_sampling_fields_that_openai_lacks(scripted):
    def text(**fields):
        return create(scripted, [asking("answer")], extra_body=fields).output_text

    assert text(stop="C in", include_stop_str_in_output=True) == "4 °C in"
    assert text(temperature=1000, min_p=1, max_output_tokens=20) == "4 °C in Oslo."
    endless = {"ignore_eos": True, "max_output_tokens": 20, "skip_special_tokens": False}
    assert text(**endless).startswith("4 °C in Oslo.<|im_end|>")


def test_a_tool_loop_goes_on_by_id_by_items_or_by_references(scripted):
    first = create(scripted, [asking("calls")], tools=[TOOL], instructions="Not carried over.")
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Two cities.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    texts = ["4", cue("answer")]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, texts, strict=True)
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        create(scripted, results, tools=[TOOL], previous_response_id=first.id),
        create(scripted, [asking("calls"), *first.output, *results], tools=[TOOL]),
        create(scripted, [asking("calls"), *references, *results], tools=[TOOL]),
    ]
    said = chat(scripted, [asking("calls")], tools=[WEATHER], max_tokens=60).choices[0].message
    same = [asking("calls"), said.model_dump(), *({"role": "tool", "content": t} for t in texts)]
    length = chat(scripted, same, tools=[WEATHER]).usage.prompt_tokens
    for second in seconds:
        assert (second.output_text, second.usage.input_tokens) == ("4 °C in Oslo.", length)
        assert second.usage.output_tokens_details.reasoning_tokens == 4


@pytest.mark.parametrize(("limit", "status"), [(60, "completed"), (10, "incomplete")])
def test_events_are_valid_and_build_the_output(scripted, limit, status):
    body = {"input": [asking("calls")], "tools": [TOOL], "max_output_tokens": limit}
    whole = Response.model_validate(scripted.http.post(RESPONSES, json=body).json())
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    lines = scripted.http.post(RESPONSES, json=body | {"stream": True}).text.split("\n")
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    output = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    assert output[-1].status == whole.status == status
    for item, other in zip(output, whole.output, strict=True):
        joined = "".join(e.delta for e in events if hasattr(e, "delta") and e.item_id == item.id)
        for one in (item, other):
            assert joined == (one.arguments if one.type == "function_call" else one.content[0].text)


def test_what_codex_sends(scripted):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "patch", "description": "Edit.", "format": grammar}
    files = {"type": "namespace", "name": "files", "description": "", "tools": [patch]}
    fields = {
        "instructions": "You are an agent.",
        "tools": [TOOL | {"strict": False}, files, {"type": "web_search"}],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a",
        "store": False,
    }
    parts = [{"type": "input_text", "text": cue("patch")}]
    items = [{"type": "message", "role": role, "content": parts} for role in ("developer", "user")]
    *_, last = create(scripted, items, stream=True, **fields)
    (call,) = last.response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert call.input == "+a\n+b"
    result = {
        "type": "custom_tool_call_output",
        "call_id": call.call_id,
        "output": cue("answer") * 2,
    }
    assert create(scripted, [*items, call, result], **fields).output_text == "4 °C in Oslo."
    with pytest.raises(openai.NotFoundError):
        scripted.client.responses.retrieve(last.response.id)


def test_a_client_searches_for_tools_which_can_then_be_called(scripted):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    elsewhere = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    *_, last = events = list(
        create(scripted, [elsewhere, asking("search")], tools=[search], stream=True)
    )
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    (call,) = last.response.output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"query": "sky"},
    )
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [TOOL]}
    second = create(scripted, [found], previous_response_id=last.response.id, tools=[search])
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 1}
    assert create(scripted, "On", previous_response_id=second.id, **forced).status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="not among the `tools`"):
        create(scripted, "On", previous_response_id=last.response.id, **forced)


def test_the_sdk_parses_structured_output_and_a_forced_call(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Paris"]

    fields = {"model": MODEL, "input": USER["content"], "temperature": 0}
    assert isinstance(
        server.client.responses.parse(text_format=Place, **fields).output_parsed, Place
    )
    forced = {"tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    (call,) = server.client.responses.parse(**fields, **forced, tool_choice="required").output
    assert isinstance(call.parsed_arguments, Place)


def test_truncation_drops_the_oldest_exchanges(scripted):
    old = [{"role": "user", "content": "a" * (CONTEXT // 2)}, {"role": "assistant", "content": "b"}]
    rule = {"role": "developer", "content": "Be brief."}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(scripted, [rule, *old * 3, asking("answer")])
    fitted = create(scripted, [rule, *old * 3, asking("answer")], truncation="auto")
    assert (
        fitted.usage.input_tokens
        == create(scripted, [rule, *old, asking("answer")]).usage.input_tokens
    )


def test_a_response_in_the_background(scripted):
    responses = scripted.client.responses
    begun = create(scripted, [asking("answer")], background=True)
    assert begun.status == "queued"
    wait_until(lambda: responses.retrieve(begun.id).status == "completed", "the response")
    assert responses.retrieve(begun.id).output_text == "4 °C in Oslo."
    with pytest.raises(openai.BadRequestError, match="completed"):
        responses.cancel(begun.id)

    events = list(create(scripted, [asking("answer")], background=True, stream=True))
    again = responses.retrieve(events[0].response.id, stream=True, starting_after=2)
    assert list(again) == events[3:]
    assert events[-1].response.output_text == "4 °C in Oslo."


def test_the_background_outlives_its_stream_until_it_is_cancelled(tiny_server):
    responses = tiny_server.client.responses
    with responses.create(model="tiny", background=True, stream=True, extra_body=ENDLESS) as stream:
        response_id = next(stream).response.id
    with responses.retrieve(response_id, stream=True) as stream:
        next(event for event in stream if event.sequence_number == 20)
        assert responses.retrieve(response_id).status == "in_progress"
        cancelled = responses.cancel(response_id)
        *_, last = stream
    assert cancelled.status == last.response.status == responses.cancel(response_id).status
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    wait_until(lambda: tiny_server.occupancy()["running"] == 0, "the abort")


def test_streams_end_with_their_clients_and_say_when_the_server_stops(tmp_path):
    write_scripted_model(tmp_path, source("qwen3"), {"go": ["unused"]})
    # With no cue, the likeliest token is always the same, and is no end.
    common = {"temperature": 0, "stream": True}
    bodies = {
        RESPONSES: {"input": "Go", **common},
        "/v1/messages": {"messages": [USER], "max_tokens": CONTEXT, **common},
    }
    with serving(tmp_path, "--dtype", "float32") as server, contextlib.ExitStack() as stack:

        def open_streams():
            streams = [server.http.stream("POST", route, json=bodies[route]) for route in bodies]
            return list(map(stack.enter_context, streams))

        open_streams()
        stack.close()
        wait_until(lambda: server.occupancy()["running"] == 0, "the aborts")
        made = re.search(
            r"\nvllm:generation_tokens_total\S* (\S+)", server.http.get("/metrics").text
        )
        assert float(made[1]) < CONTEXT
        streams = open_streams()
        server.press_ctrl_c()
        failed, error = (json.loads(s.read().rpartition(b"data: ")[2]) for s in streams)
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )
    assert (error["type"], error["error"]["type"]) == ("error", "overloaded_error")


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"input": []}, 400, "input"),
        ({"input": [{"role": "tool", "content": "4"}]}, 400, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "input[0]"),
        ({"input": [{"type": "computer_call"}]}, 400, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, 400, "input[0].call_id"),
        ({"input": [{"id": "msg_absent"}]}, 404, "input"),
        ({"previous_response_id": "resp_absent"}, 404, "previous_response_id"),
        ({"background": True, "store": False}, 400, "background"),
        ({"conversation": "conv_1"}, 400, "conversation"),
        ({"tools": [WEATHER]}, 400, "tools[0].name"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, 400, "text.format"),
    ],
    ids=lambda part: str(part)[:40],
)
def test_a_bad_request_is_refused_before_any_stream(scripted, change, status, param):
    response = scripted.http.post(RESPONSES, json={"input": "Hi", "stream": True} | change)
    assert response.status_code == status
    assert response.json()["error"]["param"].startswith(param)


def test_the_store_pushes_out_the_oldest():
    one = Stored(b"a" * 100, b"b" * 100)
    store = Store(most_bytes=2 * one.size)
    for name in "abc":
        store.add(name, one)
    assert store.get("b", "") == store.get("c", "") == one
    with pytest.raises(HttpError, match="pushed out"):
        store.get("a", "")


def test_one_key_does_not_empty_anothers_store():
    one, stores = Stored(b"a" * 100, b"b" * 100), []
    stores += [Store(stores, most_bytes=4 * one.size) for _ in range(2)]
    quiet, busy = stores
    quiet.add("kept", one)
    for name in "abcdef":
        busy.add(name, one)
    assert quiet.get("kept", "") == busy.get("d", "") == one
    with pytest.raises(HttpError, match="pushed out"):
        busy.get("c", "")


def test_references_bring_no_more_than_could_be_sent():
    item, store = {"id": "msg_1_0", "content": "a" * 400}, Store()
    store.add("resp_1", Stored(json.dumps({"output": [item]}).encode(), b"[]"))
    references = References(store, Limits(body_bytes=1000))
    assert [references.item("msg_1_0") for _ in range(2)] == [item, item]
    with pytest.raises(RequestError, match="body_bytes"):
        references.item("msg_1_0")

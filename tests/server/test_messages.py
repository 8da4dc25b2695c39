"""Anthropic's API, through its SDK."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.scripted_model import CONTEXT, cue
from tests.server.scripts import CITIES, OSLO_ONLY, SCHEMA, WEATHER, asking
from tests.server.support import CHAT, USER, chat
from tests.serving import MODEL, REQUEST_SECONDS

MESSAGES = "/v1/messages"
TOOL = {"name": "weather", "input_schema": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}
GREEDY = {"extra_body": {"temperature": 0}}


def api(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"timeout": REQUEST_SECONDS, "max_retries": 0, "http_client": http}
    return anthropic.Anthropic(base_url=server.url, api_key="unused", **options).messages


def create(server, messages, **fields):
    return api(server).create(messages=messages, **{"model": MODEL, "max_tokens": 60} | fields)


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_equals_the_chat_completion(server):
    expected = chat(server, [{"role": "system", "content": "Be brief."}, USER], max_tokens=20)
    fields = {"model": MODEL, "messages": [USER], "system": "Be brief."}
    with api(server).stream(**fields, max_tokens=20, **GREEDY) as stream:
        text, message = "".join(stream.text_stream), stream.get_final_message()
    assert text == message.content[0].text == expected.choices[0].message.content
    assert message.stop_reason == "end_turn"
    assert message.usage.output_tokens == expected.usage.completion_tokens
    assert message.usage.cache_read_input_tokens > 0
    counted = api(server).count_tokens(**fields).input_tokens
    assert counted == prompt_length(message) == expected.usage.prompt_tokens


def test_a_tool_loop_of_two_turns(scripted):
    fields = {"model": MODEL, "max_tokens": 60, "tools": [TOOL]}
    with api(scripted).stream(messages=[asking("calls")], **fields) as stream:
        first = stream.get_final_message()
    whole = create(scripted, [asking("calls")], tools=[TOOL])
    for message in (first, whole):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Two cities.", "Looking.")
        assert thinking.signature
        assert ([call.input for call in calls], message.stop_reason) == (CITIES, "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(
            calls, ["4", [{"type": "text", "text": cue("answer")}]], strict=True
        )
    ]
    history = [
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    second = create(scripted, [asking("calls"), *history], tools=[TOOL])
    assert (second.content[-1].text, second.stop_reason) == ("4 °C in Oslo.", "end_turn")

    said = chat(scripted, [asking("calls")], tools=[WEATHER], max_tokens=60).choices[0].message
    same = [said.model_dump(), *({"role": "tool", "content": c} for c in ("4", cue("answer")))]
    body = {"messages": [asking("calls"), *same], "tools": [WEATHER]}
    tokens = scripted.http.post(f"{CHAT}/render", json=body).json()["token_ids"]
    assert prompt_length(second) == len(tokens)


def test_omitted_reasoning_comes_back_through_its_signature(scripted):
    fields = {"model": MODEL, "max_tokens": 60, "tools": [TOOL], "messages": [asking("calls")]}
    omitted = {"thinking": {"type": "adaptive", "display": "omitted"}}
    with api(scripted).stream(**fields, **omitted) as stream:
        streamed = stream.get_final_message()
    replies = [api(scripted).create(**fields), api(scripted).create(**fields, **omitted), streamed]
    assert [reply.content[0].thinking for reply in replies] == ["Two cities.", "", ""]

    def tokens_after(blocks):
        result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "4"}
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        return api(scripted).count_tokens(model=MODEL, messages=[USER, *turns]).input_tokens

    (length,) = {tokens_after(reply.content) for reply in replies}
    assert tokens_after(streamed.content[1:]) < length


@pytest.mark.parametrize("is_beside", [False, True])
def test_a_text_model_is_told_what_a_tool_returned_that_it_cannot_read(scripted, is_beside):
    data, url = {"type": "base64", "data": "AAAA"}, "data:image/png;base64,AAAA"
    words = [
        f"[The tool returned {what}, which this model cannot read.]"
        for what in ("an image", "a file")
    ]
    texts = [{"type": "text", "text": text} for text in words]

    def prompt_lengths(blocks, chats, items):
        result = [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]
        said = [{"role": "tool", "content": chats}]
        output = [{"type": "function_call_output", "call_id": "a", "output": items}]
        if is_beside:
            result = [result[0] | {"content": "Read."}, *blocks]
            said = [said[0] | {"content": "Read."}, {"role": "user", "content": chats}]
            output = [output[0] | {"output": "Read."}, {"role": "user", "content": items}]
        return (
            prompt_length(create(scripted, [USER, {"role": "user", "content": result}])),
            chat(scripted, [USER, *said]).usage.prompt_tokens,
            scripted.client.responses.create(
                input=[USER, *output], max_output_tokens=1
            ).usage.input_tokens,
        )

    assert prompt_lengths(
        [{"type": "image", "source": data}, {"type": "document", "source": data}],
        [{"type": "image_url", "image_url": {"url": url}}, {"type": "file", "file": {}}],
        [{"type": "input_image", "image_url": url}, {"type": "input_file", "file_data": url}],
    ) == prompt_lengths(texts, texts, texts)


def test_events_are_named_and_valid(scripted):
    body = {"messages": [asking("calls")], "tools": [TOOL], "max_tokens": 60}
    Message.model_validate(scripted.http.post(MESSAGES, json=body).json())
    names = []
    for event in scripted.http.post(MESSAGES, json=body | {"stream": True}).text.split("\n\n")[:-1]:
        if not event.startswith(":"):
            name, data = (line.partition(": ")[2] for line in event.split("\n"))
            assert pydantic.TypeAdapter(RawMessageStreamEvent).validate_json(data).type == name
            names.append(name)
    block = ["content_block_start", "content_block_stop"]
    framing = [name for name in names if name != "content_block_delta"]
    assert framing == ["message_start", *block * 4, "message_delta", "message_stop"]


@pytest.mark.parametrize(
    "choice",
    [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}],
    ids=str,
)
def test_a_forced_call(server, choice):
    tools = [{"name": "weather", "input_schema": OSLO_ONLY}]
    message = create(server, [USER], tools=tools, tool_choice=choice)
    assert [(block.name, block.input) for block in message.content] == [("weather", CITIES[0])]


def test_what_claude_code_sends(scripted):
    def send(billing):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={billing};"},
            {"type": "text", "text": "Be brief.", **CACHED},
        ]
        body = {
            "max_tokens": 32000,
            "system": system,
            "messages": [asking("answer"), {"role": "system", "content": "Use Celsius."}],
            "tools": [TOOL | CACHED, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "me"},
        }
        return Message.model_validate(scripted.http.post(f"{MESSAGES}?beta=true", json=body).json())

    first, second = send(1), send(123456)
    assert second.content[-1].text == "4 °C in Oslo."
    assert second.usage.input_tokens <= 16, "all but the last page came from the cache"
    plain = [{"role": "system", "content": text} for text in ("Be brief.", "Use Celsius.")]
    same = chat(scripted, [plain[0], asking("answer"), plain[1]], tools=[WEATHER])
    assert prompt_length(first) == same.usage.prompt_tokens
    assert same.usage.prompt_tokens_details.cached_tokens >= same.usage.prompt_tokens - 16


def test_why_a_message_stops(scripted):
    stopped = create(scripted, [asking("answer")], stop_sequences=["C in"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "C in")
    assert stopped.content[-1].text == "4 °"
    cut = create(scripted, [asking("calls")], tools=[TOOL], max_tokens=10)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
    warmed = create(scripted, [asking("answer")], max_tokens=0)
    assert (warmed.stop_reason, warmed.content) == ("max_tokens", [])


def test_the_context_cuts_a_message_short(server):
    long = {"role": "user", "content": "word " * 222}
    message = create(server, [long], tools=[TOOL], tool_choice={"type": "any"})
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_final_assistant_message_is_continued(server):
    begun = {"role": "assistant", "content": [{"type": "text", "text": "The capital of France is"}]}
    assert create(server, [USER, begun], max_tokens=1, **GREEDY).content[0].text == " Paris"


def test_structured_output(scripted):
    form = {"type": "json_schema", "schema": OSLO_ONLY | {"additionalProperties": False}}
    fields = {"output_config": {"format": form}, "thinking": {"type": "disabled"}}
    (block,) = create(scripted, [asking("answer")], **fields).content
    assert json.loads(block.text) == CITIES[0]


def said(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    "source",
    [
        {"type": "text", "media_type": "text/plain", "data": "It is cold."},
        {"type": "content", "content": [{"type": "text", "text": "It is cold."}]},
    ],
    ids=["text", "content"],
)
def test_a_document_of_text_is_read_as_text(scripted, source):
    def count(block):
        return api(scripted).count_tokens(model=MODEL, messages=said(block))

    document = {"type": "document", "title": "Oslo", "source": source}
    assert count(document) == count({"type": "text", "text": "Oslo\nIt is cold."})


def test_a_wrong_method_or_route_gets_anthropics_shape(scripted):
    for route, kind in [("", "invalid_request_error"), ("/batches", "not_found_error")]:
        body = scripted.http.get(MESSAGES + route).json()
        assert (body["type"], body["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "role"),
        ({"messages": said({"type": "image", "source": {}})}, 400, "image's URL"),
        ({"messages": said({"type": "document", "source": {}})}, 400, "PDFs"),
        ({"messages": said({"type": "tool_result"})}, 400, "tool_use_id"),
        ({"messages": said({"type": "text", "text": "a" * CONTEXT})}, 400, "prompt is too long"),
        ({"tools": [{"input_schema": {}}]}, 400, "name"),
        ({"tool_choice": {"type": "any"}}, 400, "tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "absent"}}, 400, "absent"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            400,
            "type",
        ),
    ],
    ids=lambda part: str(part)[:40],
)
def test_errors_have_anthropics_shape(scripted, change, status, words):
    body = {"messages": [USER], "max_tokens": 5, "stream": True} | change
    response = scripted.http.post(MESSAGES, json=body)
    assert (response.status_code, response.json()["type"]) == (status, "error")
    error = response.json()["error"]
    assert error["type"] == {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert words in error["message"]

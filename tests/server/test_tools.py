import json
import subprocess

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.scripted_model import cue, write_scripted_model
from tests.server.scripts import CITIES, OSLO_ONLY, SCHEMA, WEATHER, asking
from tests.server.support import CHAT, chat, events
from tests.serving import INSPAN, MODEL, serving
from tests.templates import source

QUESTION = {"role": "user", "content": "Weather in Oslo?"}
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = {"id": "c1", **NAMED, "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}


def ask(server, messages, **fields):
    return chat(server, messages, **{"max_tokens": 150} | fields).choices[0]


def arguments(message):
    return [json.loads(call.function.arguments) for call in message.tool_calls]


def prompt(server, messages, **fields):
    tokens = server.http.post(f"{CHAT}/render", json={"messages": messages, **fields}).json()
    return server.http.post("/detokenize", json={"tokens": tokens["token_ids"]}).json()["prompt"]


def streamed_calls(server, body):
    """Joins a stream's calls, and checks the shape of every delta."""
    chunks = events(server.http.post(CHAT, json=body | {"stream": True}))
    calls = []
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
        for call in chunk["choices"][0]["delta"].get("tool_calls", ()):
            if call["index"] == len(calls):
                assert call["id"] and call["type"] == "function"
                calls.append(call["function"])
            else:
                assert set(call) == {"index", "function"} and set(call["function"]) == {"arguments"}
                calls[call["index"]]["arguments"] += call["function"]["arguments"]
    return calls, chunks[-1]["choices"][0]["finish_reason"]


def test_a_tool_loop_of_two_turns(scripted):
    first = ask(scripted, [asking("calls")], tools=[WEATHER])
    message = first.message
    assert (message.reasoning, message.content) == ("Two cities.", "Looking.")
    assert (arguments(message), first.finish_reason) == (CITIES, "tool_calls")
    assert len({call.id for call in message.tool_calls}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["4", cue("answer")], strict=True)
    ]
    history = [asking("calls"), message.model_dump(), *results]
    reply = chat(scripted, history, tools=[WEATHER], max_tokens=50)
    (second,) = reply.choices
    assert (second.message.content, second.message.tool_calls) == ("4 °C in Oslo.", None)
    assert second.finish_reason == "stop"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    shown = prompt(scripted, history, tools=[WEATHER])
    assert "<think>\nTwo cities.\n</think>" in shown
    assert '"arguments": {"city": "Tromsø 😀"}' in shown


def test_the_sdks_stream_helper_builds_the_same_message(scripted):
    fields = {"messages": [asking("calls")], "model": MODEL, "tools": [WEATHER], "n": 2}
    with scripted.client.chat.completions.stream(**fields) as stream:
        built = stream.get_final_completion()
    for choice in built.choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Looking.")
        assert (arguments(message), choice.finish_reason) == (CITIES, "tool_calls")


@pytest.mark.parametrize(
    ("which", "choice"), [("server", NAMED), ("server", "required"), ("scripted", "auto")], ids=str
)
def test_streamed_calls_join_into_the_whole_ones(request, which, choice):
    server = request.getfixturevalue(which)
    messages = [asking("calls") if which == "scripted" else QUESTION]
    body = {"messages": messages, "tools": [WEATHER], "tool_choice": choice, "temperature": 0}
    whole = server.http.post(CHAT, json=body).json()
    (only,) = ChatCompletion.model_validate(whole).choices
    calls = [call.function.model_dump() for call in only.message.tool_calls]
    assert streamed_calls(server, body) == (calls, "tool_calls")
    for value in arguments(only.message):
        jsonschema.validate(value, SCHEMA)


def test_a_forced_call_obeys_the_named_functions_schema(server):
    schema = {
        "$defs": {"unit": {"enum": ["C", "F"]}},
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "days": {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True},
            "slug": {"const": "a", "pattern": "^(?!-)[a-z-]{1,8}$"},
        },
        "required": ["unit", "days"],
    }
    tools = [WEATHER, {"type": "function", "function": {"name": 'a "b"', "parameters": schema}}]
    choice = {"type": "function", "function": {"name": 'a "b"'}}
    message = ask(server, [QUESTION], tools=tools, tool_choice=choice).message
    assert (message.content, message.tool_calls[0].function.name) == (None, 'a "b"')
    jsonschema.validate(*arguments(message), schema)
    tools[1]["function"]["strict"] = True
    body = {"messages": [QUESTION], "tools": tools, "tool_choice": choice, "stream": True}
    refusal = server.http.post(CHAT, json=body)
    assert refusal.status_code == 400
    assert "uniqueItems" in refusal.json()["error"]["message"]


def test_allowed_tools_and_a_function_without_parameters(server):
    ping = {"type": "function", "function": {"name": "ping"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ping]}}
    fields = {"tools": [WEATHER, ping], "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = ask(server, [QUESTION], **fields).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("ping", "{}")


def test_a_model_that_is_not_shown_its_tools_makes_one_call(server):
    story = {"role": "user", "content": "Tell me a story"}
    choice = ask(server, [story], tools=[WEATHER], tool_choice="required")
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
    assert server.log.count("does not show tools") == 1


def test_what_limits_automatic_calls(scripted):
    one = ask(scripted, [asking("calls")], tools=[WEATHER], parallel_tool_calls=False)
    assert arguments(one.message) == CITIES[:1]
    none = ask(scripted, [asking("calls")], tools=[WEATHER], tool_choice="none")
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")
    assert "<tool_call>" in none.message.content


def test_a_strict_tool_is_enforced_once_the_model_calls(scripted):
    strict = {"name": "weather", "parameters": OSLO_ONLY, "strict": True}
    fields = {"tools": [{"type": "function", "function": strict}], "parallel_tool_calls": False}
    assert arguments(ask(scripted, [asking("wrong")], **fields).message) == CITIES[:1]
    assert ask(scripted, [asking("answer")], **fields).message.content == "4 °C in Oslo."
    straddling = ask(scripted, [asking("calls")], **fields)  # its marker ends inside a token
    assert arguments(straddling.message) == CITIES[:1]


def test_a_call_that_was_cut_short_can_be_sent_back(scripted):
    cut = ask(scripted, [asking("calls")], tools=[WEATHER], max_tokens=10)
    assert cut.finish_reason == "length"
    assert cut.message.tool_calls[0].function.arguments == '{"city": "Os'
    history = [asking("calls"), cut.message.model_dump(), asking("answer")]
    assert ask(scripted, history, tools=[WEATHER]).message.content == "4 °C in Oslo."


def test_the_functions_of_older_clients(scripted):
    fields = {"functions": [WEATHER["function"]]}
    first = ask(scripted, [asking("calls")], **fields)
    assert first.finish_reason == "function_call"
    assert json.loads(first.message.function_call.arguments) == CITIES[0]
    result = {"role": "function", "name": "weather", "content": "4 C"}
    shown = prompt(scripted, [QUESTION, first.message.model_dump(), result], **fields)
    assert '{"city": "Oslo"}}\n</tool_call>' in shown and "<tool_response>\n4 C" in shown


@pytest.mark.parametrize("content", [{"content": []}, {"content": None}, {}], ids=str)
def test_every_form_of_no_text_gives_one_prompt(scripted, content):
    def shown(assistant, result):
        calling = {"role": "assistant", **assistant, "tool_calls": [CALL]}
        tool = {"role": "tool", "tool_call_id": "c1", "content": result}
        return prompt(scripted, [QUESTION, calling, tool], tools=[WEATHER])

    plain = shown({"content": ""}, "4 C")
    assert shown(content, [{"type": "text", "text": "4 C"}]) == plain
    assert "4 C" in plain and "None" not in plain


def test_reasoning_can_be_hidden_or_turned_off(scripted):
    hidden = ask(scripted, [asking("answer")], include_reasoning=False).message
    assert hidden.model_dump(exclude_none=True) == {"role": "assistant", "content": "4 °C in Oslo."}
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert prompt(scripted, [QUESTION], **off).endswith("</think>\n\n")


@pytest.mark.parametrize("begun", [[], [{"role": "assistant", "content": "<think>\nSo"}]], ids=len)
def test_constraints_start_after_the_reasoning(scripted, begun):
    fields = {"continue_final_message": bool(begun)}
    messages = [asking("answer"), *begun]
    schema = OSLO_ONLY | {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    message = ask(scripted, messages, response_format=form, **fields).message
    assert (message.reasoning, json.loads(message.content)) == ("It is cold.", CITIES[0])
    tool = {"type": "function", "function": {"name": "weather", "parameters": OSLO_ONLY}}
    message = ask(scripted, messages, tools=[tool], tool_choice=NAMED, **fields).message
    assert (message.reasoning, arguments(message)) == ("It is cold.", CITIES[:1])


@pytest.mark.parametrize(
    "form", [{"choice": ["a/b"]}, {"regex": "a/b"}, {"grammar": 'root ::= "a" "/b"'}], ids=str
)
def test_constraints_hold_when_the_model_does_not_reason(scripted, form):
    assert ask(scripted, [QUESTION], structured_outputs=form).message.content == "a/b"


def test_mistrals_markers_are_special_tokens(tmp_path):
    markers = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<unrelated>"]
    script = ["[THINK]", "Hm.", "[/THINK]", "On it", "<unrelated>"]
    script += ["[TOOL_CALLS]", "weather", "[ARGS]", "{}"]
    write_scripted_model(tmp_path, source("mistral_medium_3_5"), {"go": script}, markers)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "mistral", "--dtype", "float32"]
    with serving(tmp_path, *flags, "--served-model-name", MODEL) as server:
        for choice, text in (("auto", "On it"), ("required", None)):
            fields = {"tools": [WEATHER], "tool_choice": choice, "reasoning_effort": "medium"}
            message = ask(server, [asking("go")], **fields).message
            assert (message.reasoning, message.content) == ("Hm.", text)
            (call,) = message.tool_calls
            assert (call.function.name, len(call.id)) == ("weather", 9)
            jsonschema.validate(*arguments(message), SCHEMA)


def test_a_strict_tool_is_enforced_in_xml_and_reasoning_needs_no_word_in_the_template(tmp_path):
    script = ["<think>", "Hm.", "</think>", "<function=", "weather>\n", "<parameter=city>\n"]
    script += ["Bergen", "\n</parameter>\n", "</function>"]
    write_scripted_model(tmp_path, source("qwen3_coder"), {"go": script})
    with serving(tmp_path, "--dtype", "float32", "--served-model-name", MODEL) as server:
        assert "format of tool calls" not in server.log
        for is_strict, city in ((False, "Bergen"), (True, "Oslo")):
            function = {"name": "weather", "parameters": OSLO_ONLY, "strict": is_strict}
            tools = [{"type": "function", "function": function}]
            message = ask(server, [asking("go")], tools=tools, parallel_tool_calls=False).message
            assert (message.reasoning, message.content) == ("Hm.", None)
            assert arguments(message) == [{"city": city}]


def test_gemmas_special_markers_are_read_and_its_turn_ends_where_a_result_would_begin(tmp_path):
    markers = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
    script = ["<|channel>", "thought\nHm.", "<channel|>", "<|tool_call>", "call:weather{city:"]
    script += ['"Oslo"}', "<tool_call|>", "<|tool_response>", "Made up"]
    write_scripted_model(tmp_path, source("gemma4"), {"go": script}, markers)
    with serving(tmp_path, "--dtype", "float32", "--served-model-name", MODEL) as server:
        message = ask(server, [asking("go")], tools=[WEATHER]).message
    assert (message.reasoning, message.content, arguments(message)) == ("Hm.", None, CITIES[:1])


def test_an_unknown_parser_is_bad_usage():
    command = [*INSPAN, "serve", MODEL, "--tool-call-parser", "morse"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "hermes" in result.stderr

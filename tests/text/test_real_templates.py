"""Prompts against transformers, and replies against the templates' own way of writing them."""

import itertools
import json
import re
from unittest.mock import Mock

import jinja2
import pytest
import transformers
from packaging.version import Version
from transformers import PreTrainedTokenizerFast

from inspan import RequestError
from inspan.front.model.served_model import ServedModel
from inspan.text.chat_template import ChatTemplate
from inspan.text.conversation import tool_call
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import chat_tools
from tests.scripted_model import write_tokenizer
from tests.templates import NAMES, source

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MARKERS = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"] + [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")
]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PROPERTIES = {"city": {"type": "string", "description": "<Øst & 西>"}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Forecast.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": ' "Tromsø"\n', "days": 2}
SYSTEM = {"role": "system", "content": " Be brief.\n"}
USER = {"role": "user", "content": "Weather? 😀 "}
ANSWER = {"role": "assistant", "content": "It is ", "reasoning": "Cold."}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "4 C"}
TOOL_USERS = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_1"),
    *("llama3_2", "mistral_medium_3_5", "gptoss"),
]
PARTS_ONLY = ["idefics2", "idefics3", "llava_next", "smolvlm"]  # they drop content that is a string
IMAGE_MARKS = {
    "gemma3": "<start_of_image>",
    "mistral_medium_3_5": "[IMG]",
    "qwen3_5_think": "<|image_pad|>",
    "smolvlm": "<image>",
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def said(words):
    return {"type": "text", "text": words}


def in_parts(message):
    return message | {"content": [said(message["content"])]}


def for_the_reference(message):
    """An older transformers does not pass `reasoning` on under the names that templates read."""
    if "reasoning" not in message or Version(transformers.__version__) >= Version("5.27"):
        return message
    return message | dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"])


def calling(arguments, **fields):
    calls = [tool_call("abcdefghi", "weather", arguments)]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, MARKERS, TAGS)
    return folder


def served(folder, template):
    return ServedModel(
        folder, Mock(pooling=None), None, Tokenizer(folder), ChatTemplate(template, SPECIAL)
    )


@pytest.mark.parametrize("name", NAMES)
def test_prompts_equal_those_of_transformers(folder, name):
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **SPECIAL)
    theirs.chat_template = source(name)
    ours = served(folder, source(name))

    def both(messages, sent=None, tools=None, continues=False, **variables):
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        given = list(map(for_the_reference, messages))
        given = list(map(in_parts, given)) if name in PARTS_ONLY else given
        try:
            expected = theirs.apply_chat_template(
                given, tools=tools, tokenize=False, **options, **variables
            )
        except (jinja2.TemplateError, ValueError, TypeError):
            expected = None
        try:
            offered = chat_tools(tools or [])
            prompt = ours.render_chat(
                sent or messages, not continues, variables, offered, continues
            )
        except RequestError:
            prompt = None
        assert prompt == expected
        return prompt

    assert both([USER])
    both([SYSTEM, USER, ANSWER, USER], enable_thinking=False)
    both([USER, ANSWER], continues=True)
    history = [SYSTEM, USER, calling(ARGUMENTS, reasoning="Ask."), RESULT]
    sent = [SYSTEM, USER, calling(json.dumps(ARGUMENTS), reasoning="Ask.", content=None), RESULT]
    if not name.startswith(("deepseekv3", "deepseek_r1")):  # which take calls in one form alone
        assert both(history, sent, TOOLS) or name not in TOOL_USERS


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v3", "deepseekv3_v5"])
def test_a_template_that_wants_arguments_as_text_gets_the_clients_own(folder, name):
    history = [USER, calling('{"city":"Tromsø"}', content=None), RESULT]
    # Not through transformers, which leaves out the null content that these templates ask for.
    theirs = jinja2.Template(source(name), trim_blocks=True, lstrip_blocks=True)
    expected = theirs.render(messages=history, add_generation_prompt=True, **SPECIAL)
    assert '{"city":"Tromsø"}' in expected
    model = served(folder, source(name))
    assert model.render_chat(history, True, {}) == expected
    prompt = model.render_chat([USER, calling(ARGUMENTS, content="On it."), RESULT], True, {})
    assert "On it." in prompt and json.dumps(ARGUMENTS, ensure_ascii=False) in prompt


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_gets_the_template_for_them(tmp_path, folder, in_files):
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **SPECIAL)
    needs_tools = "{{ tools | length }}"
    theirs.chat_template = {"default": source("smollm2"), "tool_use": needs_tools + source("qwen3")}
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    template = ChatTemplate.of_model(tmp_path, SPECIAL)
    model = ServedModel(tmp_path, Mock(pooling=None), None, Tokenizer(tmp_path), template)
    chat = [SYSTEM, USER, SYSTEM, calling(ARGUMENTS), RESULT]
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(chat, tools, tokenize=False)
        assert model.render_chat(chat, False, {}, chat_tools(tools or [])) == expected


@pytest.mark.parametrize("name", TOOL_USERS)
def test_nothing_of_an_agents_conversation_is_refused_or_lost(folder, name):
    calls = [tool_call(f"call_{n}", "weather", {"city": f"city-{n}"}) for n in (1, 2)]
    messages = [
        {"role": "system", "content": "rule-1"},
        {"role": "developer", "content": "rule-2"},
        USER,
        {"role": "assistant", "content": ""},
        USER,
        {"role": "system", "content": "rule-3"},
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"result-{n}"} for n in (2, 1)),
        {"role": "developer", "content": "rule-4"},
    ]
    tools = chat_tools([{"function": {"name": "weather", "parameters": SCHEMA}}])
    prompt = served(folder, source(name)).render_chat(messages, True, {}, tools)
    for words in (
        "rule-1",
        "rule-2",
        "rule-3",
        "rule-4",
        "city-1",
        "city-2",
        "result-1",
        "result-2",
    ):
        assert prompt.count(words) == 1
    assert prompt.index("Weather?") < prompt.index("rule-3") < prompt.index("result-2")


@pytest.mark.parametrize("name", IMAGE_MARKS)
def test_prompts_with_images_equal_those_of_transformers(folder, name):
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **SPECIAL)
    theirs.chat_template = source(name)

    def conversation(image):
        first = {"role": "user", "content": [said("This"), image, said("and"), image, image]}
        return [in_parts(SYSTEM), first, in_parts(ANSWER), USER | {"content": [image, said("?")]}]

    expected = theirs.apply_chat_template(
        conversation({"type": "image"}), tokenize=False, add_generation_prompt=True
    )
    assert served(folder, source(name)).render_chat(conversation(IMAGE), True, {}) == expected
    assert expected.count(IMAGE_MARKS[name]) == 4


@pytest.mark.parametrize("name", IMAGE_MARKS)
def test_an_image_keeps_its_place_whoever_sends_it(folder, name):
    def shown(message, number):
        return message | {"content": [said(f"before-{number}"), IMAGE, said(f"after-{number}")]}

    messages = [shown(SYSTEM, 0), shown(USER, 1), shown(SYSTEM, 2), shown(ANSWER, 3), USER]
    if name in TOOL_USERS:
        messages += [calling(ARGUMENTS), shown(RESULT, 4)]
    prompt = served(folder, source(name)).render_chat(messages, True, {})
    pieces = prompt.split(IMAGE_MARKS[name])
    assert len(pieces) == 5 + (name in TOOL_USERS)
    for number, (before, after) in enumerate(itertools.pairwise(pieces)):
        assert f"before-{number}" in before and f"after-{number}" in after
    assert "base64" not in prompt


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_a_template_that_knows_no_images_says_so(folder, name):
    with pytest.raises(RequestError, match="--chat-template"):
        served(folder, source(name)).render_chat([USER | {"content": [IMAGE]}], True, {})


def test_each_call_goes_before_its_own_result_or_else_the_first_without_one(folder):
    calls = [tool_call(id, f"call-{n}", {}) for n, id in enumerate("abacd")]
    results = [RESULT | {"tool_call_id": id, "content": f"result-{id}"} for id in "cxaa"]
    messages = [USER, calling({}, tool_calls=calls), *results]
    prompt = served(folder, source("llama3_1")).render_chat(messages, True, {})
    order = "call-3 result-c call-0 result-x call-2 result-a call-1 result-a call-4"
    assert re.findall(r"(?:call|result)-\w", prompt) == order.split()


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("inspan.text.chat_template._MOST_SECONDS", 0.001)
    endless = (
        "{% for a in range(99999) %}{% for b in range(99999) %}{{ b }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(RequestError, match="fewer messages"):
        ChatTemplate(endless, {}).render([USER], True, {})


def test_call_ids_are_shortened_for_a_template_that_insists(folder):
    template = """{% for m in messages %}{% for call in m.tool_calls or [] %}
    {{ raise_exception("9 characters") if call.id | length != 9 }}
    {{ call.function.arguments }} {{ call.id }}{% endfor %} {{ m.tool_call_id }}{% endfor %}"""
    calls = [tool_call("toolu_0123456789", "weather", {})]
    messages = [calling({}, tool_calls=calls), RESULT | {"tool_call_id": "toolu_0123456789"}]
    _, of_call, of_result = served(folder, template).render_chat(messages, True, {}).split()
    assert of_call == of_result and of_call.isalnum()


def test_a_template_that_shows_only_a_calls_id_gets_the_name_in_it(folder):
    template = """{% for m in messages %}{% for call in m.tool_calls or [] %}
    {{ call.id }} {{ call.function.arguments | tojson }}{% endfor %} {{ m.tool_call_id }}
    {% endfor %}"""
    prompt = served(folder, template).render_chat([calling({}), RESULT] * 2, True, {})
    assert prompt.split() == [
        *("functions.weather:0", "{}", "functions.weather:0"),
        *("functions.weather:1", "{}", "functions.weather:1"),
    ]

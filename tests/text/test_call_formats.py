"""Formats of calls against the templates that write them, and grammars against the readers."""

import functools
import json
import random
import re
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest

from benchmarks.tool_formats import END_OF_TURN, TOOLS, fault, written_reply
from inspan.core.protocol.request import Constraint, Sampling
from inspan.engine.grammar.matcher import Grammar, Matcher
from inspan.front.model.served_model import ServedModel
from inspan.server.chat.formats import unknown_format_notice
from inspan.server.options import ServerOptions
from inspan.text.chat_template import ChatTemplate
from inspan.text.habits import Habits
from inspan.text.replies.call_formats import FORMATS
from inspan.text.replies.dialect import ReplyReader
from inspan.text.replies.lark import Lark
from inspan.text.replies.parsers import pick_dialect
from inspan.text.tokenizer import Tokenizer
from inspan.text.tools import chat_tools, function_tool
from tests.scripted_model import write_tokenizer
from tests.templates import source

END, VOCABULARY = 256, 320
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>', "｜DSML｜"]
SPECIAL += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>"]
TEMPLATES = [
    *("qwen3", "qwen3_5_think", "qwen3_coder_v2", "llama3_1", "mistral_medium_3_5", "glm4moe"),
    *("glm4_7", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "lfm2_2_5"),
    *("olmo3_instruct", "nemotron_3_nano"),
]
# No parser has these, so they must be learnt.
MADE_UP = {
    "json": "<<do>>{{ f.name }} with {{ f.arguments | tojson }}<<done>>",
    "tags": "<use tool='{{ f.name }}'>{% for key, value in f.arguments.items() %}"
    "<set>{{ key }}<to>{{ value }}</set>{% endfor %}</use>\n",
}
ONE_BY_ONE = {
    "$defs": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "city": {"type": "string", "minLength": 1, "maxLength": 6},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/days"}, "maxItems": 2},
        "ends": {"type": "array", "items": {"const": "</parameter>'"}, "maxItems": 1},
    },
    "required": ["city", "days"],
}
ONLY_AS_JSON = {"properties": {"id": {"type": "string", "pattern": "^[0-9]$"}}, "required": ["id"]}
STRICT = [
    function_tool({"name": name, "parameters": schema, "strict": True}, name)
    for name, schema in {"a": ONE_BY_ONE, "a_b": ONLY_AS_JSON, "c": {}}.items()
]


def made_up(call):
    return (
        "{{ tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls"
        " or [] %}{% set f = call.function %}" + call + "{% endfor %}</s>{% endfor %}"
    )


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, SPECIAL, PLAIN)
    return Tokenizer(folder)


@functools.cache
def compiled(folder, grammar):
    constraint = Constraint("grammar", grammar.lark, starts_after=grammar.after)
    return Grammar(constraint, str(folder), VOCABULARY)


def new_matcher(tokenizer, grammar):
    return Matcher(compiled(tokenizer.path, grammar), Sampling(stop_tokens=frozenset([END])))


def next_tokens(matcher):
    mask = matcher.mask()
    if mask is None:
        return [END]
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def is_allowed(tokenizer, grammar, text):
    matcher = new_matcher(tokenizer, grammar)
    for token in tokenizer.encode(text):
        if matcher.has_begun and token not in next_tokens(matcher):
            return False
        matcher.feed(token)
    return not matcher.has_begun or END in next_tokens(matcher)


@pytest.mark.parametrize("name", [*TEMPLATES, *MADE_UP])
def test_calls_as_a_template_writes_them_are_read_back_and_can_be_forced(tokenizer, name):
    template = made_up(MADE_UP[name]) if name in MADE_UP else source(name)
    calls, reply = written_reply(template)
    assert not fault(template, calls, reply)
    habits = Habits(ChatTemplate(template, {"eos_token": "</s>", "bos_token": "<s>"}))
    dialect = pick_dialect(habits.spelled, None, None, habits.call_format)
    tools = list(chat_tools(TOOLS))
    simple = {"name": "get_time", "arguments": {"city": "Oslo", "days": 3}}
    sample = {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": simple}]}
    whole = habits.template.render(
        habits.fit_messages([{"role": "user", "content": "?"}, sample]), False, {}
    )
    own = whole[whole.rindex(habits.call_format.layouts[0].opener) :]
    own = END_OF_TURN.split(own)[0].strip().replace("'Oslo'", '"Oslo"')
    forced = dialect.grammar(Lark(tokenizer), "answering", "", tools, several=True)
    strict = dialect.grammar_once_calling(Lark(tokenizer), "answering", tools, several=True)
    assert is_allowed(tokenizer, strict, "Hi") and not is_allowed(tokenizer, forced, "Hi")
    for grammar in (forced, strict):
        assert is_allowed(tokenizer, grammar, own)
        for right, wrong in (("city", "town"), ("3", "3.5")):
            assert not is_allowed(tokenizer, grammar, own.replace(right, wrong))


@pytest.mark.parametrize(
    "parser", [*{calls: name for name, calls in FORMATS.items()}.values(), "openai"]
)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(tokenizer, parser):
    dialect, choices = pick_dialect("", parser, None), random.Random(0)
    grammar = dialect.grammar(Lark(tokenizer), "answering", "", STRICT, several=True)
    tools, seen = {tool.name: tool for tool in STRICT}, set()
    awkward = set(tokenizer.encode("\"'\\\n <>/{}[](),:=a1")) | set(range(END, VOCABULARY))
    for _ in range(20):
        matcher, tokens = new_matcher(tokenizer, grammar), []
        while True:
            allowed = next_tokens(matcher)
            likely = [one for one in allowed if one in awkward] if len(allowed) > 20 else []
            if (token := choices.choice(likely or allowed)) == END:
                break
            matcher.feed(token)
            tokens.append(token)
        reply = tokenizer.decode(tokens)
        events = ReplyReader(dialect, "answering", tools).push(reply, True)
        calls = [(kind, text) for kind, text in events if kind != "reasoning"]
        assert calls[0][0] == "call" and "text" not in dict(calls), reply
        joined = "".join(f"\0{text}\0" if kind == "call" else text for kind, text in calls)
        for name, arguments in re.findall("\0(.*?)\0([^\0]*)", joined):
            jsonschema.validate(json.loads(arguments), tools[name].parameters)
            seen.add(name)
    assert seen == set(tools)


def test_a_strict_tool_is_enforced_in_every_channel_of_harmony(tokenizer):
    dialect = pick_dialect("", "openai", None)
    grammar = dialect.grammar_once_calling(Lark(tokenizer), "may_think", STRICT, several=True)
    begun = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.a_b <|constrain|>json<|message|>{"id": "1"}'
    preamble = "commentary<|message|>On it.<|end|><|start|>assistant<|channel|>"
    for rest in (call, preamble + call, "final<|message|>Hi"):
        assert is_allowed(tokenizer, grammar, begun + rest)
    for rest in (call.replace("1", "x"), call.replace("commentary", "analysis")):
        assert not is_allowed(tokenizer, grammar, begun + rest)


def test_a_call_that_no_grammar_saw_is_not_taken_for_a_strict_one():
    slip = '<tool_call>{"name": "a", "arguments": {}}</tool_call>'
    reader = ReplyReader(pick_dialect("", "qwen3_xml", None), "answering", {"a": STRICT[0]})
    assert {event.kind for event in reader.push(slip, True)} == {"text"}


def test_older_mistrals_are_made_to_write_a_list(tmp_path):
    write_tokenizer(tmp_path, ["[TOOL_CALLS]"])
    dialect, tokenizer = pick_dialect("", "mistral", None), Tokenizer(tmp_path)
    one = '{"name": "c", "arguments": {}, "id": "abcdefghi"}'
    for several in (True, False):
        grammar = dialect.grammar(Lark(tokenizer), "answering", "", STRICT, several)
        assert is_allowed(tokenizer, grammar, f"[TOOL_CALLS][{one}]")
        assert is_allowed(tokenizer, grammar, f"[TOOL_CALLS] [{one}, {one}]") == several
        assert not is_allowed(tokenizer, grammar, "[TOOL_CALLS]c[ARGS]{}")


def test_a_model_with_no_tokens_for_the_tags_is_led_straight_to_one_call(tmp_path):
    write_tokenizer(tmp_path)
    dialect, tokenizer = pick_dialect("", "hermes", None), Tokenizer(tmp_path)
    grammar = dialect.grammar(Lark(tokenizer), "thinking", "", STRICT, several=True)
    call = '\n<tool_call>\n{"name": "c", "arguments": {}}\n</tool_call>'
    assert is_allowed(tokenizer, grammar, f"</think>{call}")
    assert not is_allowed(tokenizer, grammar, f"Hm.</think>{call}")
    assert not is_allowed(tokenizer, grammar, f"</think>{call}{call}")


def test_only_an_unknown_format_is_named(tokenizer):
    def notice(template, **options):
        model = ServedModel(
            tokenizer.path, Mock(pooling=None), None, tokenizer, ChatTemplate(template, {})
        )
        return unknown_format_notice(model, ServerOptions(model_names=(), **options))

    unknown = made_up("RUN {{ f.name }} ON {{ f.arguments.values() | join(' & ') }}")
    assert "such as 'RUN zqfirst ON" in notice(unknown)
    assert not notice(unknown, tool_call_parser="pythonic")
    assert not any(notice(source(name)) for name in ("smollm2", "gptoss", "gemma4"))

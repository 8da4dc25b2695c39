"""Each reader gives the same events however its input is cut."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.text.replies.dialect import ReplyReader
from inspan.text.replies.parsers import pick_dialect
from inspan.text.tools import function_tool

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "list": {"$ref": "#/$defs/list"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"list": {"type": "array"}}}
TOOLS = {"f": function_tool({"name": "f", "parameters": SCHEMA}, "f")}
TRICKY = r'{"s": "}\\\" </tool_call> 😀", "list": [{"a": [1]}]}'


def call(arguments, name="f"):
    return [("call", name), ("arguments", arguments)]


def xml(**values):
    parameters = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items()
    )
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


CASES = {
    "hermes": [
        (f'Hi.\n\n<tool_call>\n{{"name": "f", "arguments": {TRICKY}}}\n</tool_call>\n',
         [("text", "Hi."), *call(TRICKY)]),
        ('<tool_call>{"arguments": {}, "name": "g"}}</tool_call>\n<tool_call>{"name": "f"}',
         [*call("{}", "g"), *call("{}")]),
        (r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call> Done',
         [*call('{"n": 1}'), ("text", "Done")]),
        ('<tool_call>{"name": "f", "arguments": {"s": "a\nb"}</tool_call>', call(r'{"s": "a\nb"}')),
        ('<tool_call>{"name": "f", "arguments": {"s": "cut', call('{"s": "cut')),
        (" Use <tool_call> tags <tool \n", [("text", " Use <tool_call> tags <tool \n")]),
        ('<tool_call>{"a": 1}</tool_call>', [("text", '<tool_call>{"a": 1}</tool_call>')]),
        (" <think>\na < b\n</think>\n\nHi ", [("reasoning", "a < b"), ("text", "Hi ")]),
        ("<think>\n\n</think>\n\n<think>", [("text", "<think>")]),
        ("<think>never ends </thi", [("reasoning", "never ends </thi")]),
        ('<think>So <tool_call>{"name": "f"}', [("reasoning", "So"), *call("{}")]),
    ],
    "qwen3_coder": [
        (xml(s='    x = "<b>"\n'), call(r'{"s": "    x = \"<b>\"\n"}')),
        (xml(s=1, n=1, b=True, list="[1]", maybe=None, other="{}") + "\n" + xml(maybe=1, n="x"),
         [*call('{"s": "1", "n": 1, "b": true, "list": [1], "maybe": null, "other": {}}'),
          *call('{"maybe": "1", "n": "x"}')]),
        ("On it.\n<function=f>\n<parameter=s>\na\n<parameter=n>2\n</function>\n</tool_call>",
         [("text", "On it."), *call('{"s": "a", "n": 2}')]),
        (xml(list="['a', {'b': True}]", s="['a']"),
         call('''{"list": ["a", {"b": true}], "s": "['a']"}''')),
        (xml() + xml(s=""), [*call("{}"), *call('{"s": ""}')]),
        ("<tool_call>\n<function=f>\n<parameter=s>\ncut", call('{"s": "cut')),
        ("<function=\n", [("text", "<function=\n")]),
    ],
    "mistral": [
        (f"Hi[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abc123XYZ[ARGS]{{}}",
         [("text", "Hi"), *call(TRICKY), *call("{}", "g")]),
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abc"}, {"name": "g"}]',
         [*call('{"n": 1}'), *call("{}", "g")]),
        ("[TOOL_CALLS]f{}", call("{}")),
        ("[TOOL_CALLS] is a token", [("text", "[TOOL_CALLS] is a token")]),
    ],
    "llama3_json": [
        (f'<|python_tag|>{{"name": "f", "parameters": {TRICKY}}}', call(TRICKY)),
        ('\n{"type": "function", "name": "f", "parameters": {}}; {"name": "f", "arguments": {}}',
         [*call("{}"), *call("{}")]),
        ('{"name": "Ada", "age": 36}', [("text", '{"name": "Ada", "age": 36}')]),
        (' {"answer": 1}', [("text", ' {"answer": 1}')]),
    ],
    "glm47": [
        ("Hi<tool_call>f<arg_key>s</arg_key>\n<arg_value>\n1</arg_value><arg_key>n</arg_key>"
         "<arg_value>1</arg_value></tool_call><tool_call>g\n</tool_call>",
         [("text", "Hi"), *call(r'{"s": "\n1", "n": 1}'), *call("{}", "g")]),
        ("Use <tool_call> tags\nhere", [("text", "Use <tool_call> tags\nhere")]),
    ],
    "deepseek_v32": [
        ('<｜DSML｜function_calls><｜DSML｜invoke name="f">'
         '<｜DSML｜parameter name="x" string="true">1</｜DSML｜parameter>'
         '<｜DSML｜parameter name="y" string="false">1</｜DSML｜parameter>',
         call('{"x": "1", "y": 1}')),
    ],
    "kimi_k2": [
        ("<|tool_calls_section_begin|> <|tool_call_begin|> functions.a.b:0 "
         "<|tool_call_argument_begin|> {} <|tool_call_end|><|tool_calls_section_end|>",
         call("{}", "a.b")),
    ],
    "minimax_m3": [
        ('@<tool_call>@<invoke name="f">@<list>@<item>@<list>@</list>@</item>@<item>2@</item>'
         "@</list>@<s>1@</s>@</invoke>@</tool_call>".replace("@", "]<]minimax[>["),
         call('{"list": [{"list": ""}, 2], "s": "1"}')),
    ],
    "gemma4": [
        ('<|tool_call>call:f{list:[{a:null},-1.5],s:<|"|>"}\\<|"|>}<tool_call|>',
         call(r'{"list": [{"a": null}, -1.5], "s": "\"}\\"}')),
        ("<|tool_call>call:f{list:[1<tool_call|>", call('{"list": [1]}')),
    ],
    "pythonic": [
        (r"""[f(s='it's \x41\d\'', list=(1, None,),), f()] Done""",
         [*call(r"""{"s": "it's A\\d'", "list": [1, null]}"""), *call("{}"), ("text", "Done")]),
        ('[f(s="cut', call('{"s": "cut')),
        ("[g(n=1)]", [("text", "[g(n=1)]")]),
        ("[f(x) is a function]", [("text", "[f(x) is a function]")]),
    ],
    "openai": [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi",
         [("reasoning", "Hm."), ("text", "Hi")]),
        ("<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>commentary "
         f"to=functions.f <|constrain|>json<|message|>{TRICKY}<|call|>",
         [("text", "On it."), *call(TRICKY)]),
        (" to=functions.f<|channel|>commentary json<|message|>{}", call("{}")),
        ("no header", [("text", "no header")]),
        ("<|channel|>anal", []),
    ],
}  # fmt: skip
FRAGMENTS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<function=f>"),
    *("</function>", "<parameter=s>", "<parameter=n>", "</parameter>", "[TOOL_CALLS]", "f[ARGS]"),
    *("<|channel|>", "analysis", " to=functions.f", "<|message|>", "<|end|>", "<|start|>"),
    *('{"name": "f"', ', "arguments": ', '{"s": "', *"{}[]()<>\"',:;=\\ \n1é"),
]


def read(dialect, stage, pieces, tools=TOOLS):
    """The events, with the neighbours that are one text joined."""
    reader = ReplyReader(dialect, stage, tools)
    events = [event for piece in pieces[:-1] for event in reader.push(piece, False)]
    joined = []
    for kind, text in events + reader.push(pieces[-1], True):
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def assert_every_cut_agrees(dialect, stage, text, tools=TOOLS):
    whole = read(dialect, stage, [text], tools)
    assert read(dialect, stage, [*text, ""], tools) == whole
    for cut in range(len(text) + 1):
        assert read(dialect, stage, [text[:cut], text[cut:]], tools) == whole
    return whole


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [(parser, *case) for parser, cases in CASES.items() for case in cases],
    ids=lambda part: str(part)[:30],
)
def test_known_replies_cut_at_every_point(parser, text, expected):
    assert assert_every_cut_agrees(pick_dialect("", parser, "qwen3"), "may_think", text) == expected


@pytest.mark.parametrize("parser", CASES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data())
def test_damaged_replies_cut_at_every_point(parser, data):
    dialect = pick_dialect(
        "", parser, data.draw(st.sampled_from([None, "mistral", "cohere_command4"]))
    )
    text = data.draw(st.sampled_from(CASES[parser]))[0]
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    noise = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=8)))
    stage = data.draw(st.sampled_from(["may_think", "thinking", "answering"]))
    tools = data.draw(st.sampled_from([TOOLS, TOOLS, {}]))
    events = assert_every_cut_agrees(dialect, stage, text[:start] + noise + text[end:], tools)
    for before, event in itertools.pairwise([("text", ""), *events]):
        assert event[0] != "arguments" or before[0] == "call"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text())
def test_any_string_argument_survives(value):
    arguments = json.dumps({"s": value})
    replies = {"mistral": f"[TOOL_CALLS]f[ARGS]{arguments}", "qwen3_xml": xml(s=value)}
    replies["pythonic"] = f"[f(s={value!r})]"
    for parser, text in replies.items():
        _, (_, read_back) = read(pick_dialect("", parser, None), "answering", [*text, ""])
        assert json.loads(read_back) == {"s": value}


@pytest.mark.parametrize(
    ("parser", "begun"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a long te'),
        ("qwen3_xml", "<tool_call><function=f><parameter=s>\na long te"),
        ("gemma4", '<|tool_call>call:f{s:<|"|>a long te'),
        ("pythonic", "[f(s='a long te"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "a long te'),
        ("llama3_json", '{"name": "f", "parameters": {"s": "a long te'),
        ("openai", '<|channel|>commentary to=functions.f<|message|>{"s": "a long te'),
    ],
)
def test_arguments_are_handed_on_before_the_call_ends(parser, begun):
    name, *rest = ReplyReader(pick_dialect("", parser, None), "answering", TOOLS).push(begun, False)
    assert (name.text, "".join(event.text for event in rest)) == ("f", '{"s": "a long te')


@pytest.mark.parametrize(
    ("tokens", "reply"),
    [
        ((), "<think>Hm.</think>Hi"),
        (("<seed:think>", "</seed:think>"), "<seed:think>Hm.</seed:think>Hi"),
        (("[THINK]", "[/THINK]"), "[THINK]Hm.[/THINK]Hi"),
        (
            ("<|START_THINKING|>", "<|END_THINKING|>"),
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi<|END_RESPONSE|>",
        ),
    ],
)
def test_reasoning_tags_that_the_template_never_spells(tokens, reply):
    dialect = pick_dialect("", None, None, tokens=tokens)
    expected = [("reasoning", "Hm."), ("text", "Hi")]
    assert assert_every_cut_agrees(dialect, "may_think", reply, {}) == expected

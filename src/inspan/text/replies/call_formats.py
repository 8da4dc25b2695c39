"""The ways in which models write tool calls, under vLLM's names for their parsers."""

from collections.abc import Sequence
from dataclasses import replace

from inspan.text.replies.keyword_calls import Keywords
from inspan.text.replies.lark import Lark, either, escaped
from inspan.text.replies.layout import Layout
from inspan.text.replies.scanner import Reading, Scanner
from inspan.text.replies.xml_calls import NestedTags, Tags
from inspan.text.tools import Tool, Tools


class CallFormat:
    """A model can be made to write the `layouts`. The `slips` are only read.

    With `is_whole_reply` no marker opens a call, so one counts only at the start of the answer, and
    only if it names a tool that is offered.
    """

    def __init__(
        self,
        *layouts: Layout,
        slips: Sequence[Layout] = (),
        trigger: str = "",
        is_whole_reply: bool = False,
        ends_of_turn: tuple[str, ...] = (),
    ) -> None:
        self.layouts = layouts
        self.is_whole_reply = is_whole_reply
        self.ends_of_turn = ends_of_turn
        self.trigger = trigger or layouts[0].opener  # from here on, a strict tool is enforced
        self._read = (*layouts, *slips)
        self.openers = tuple(dict.fromkeys(layout.opener for layout in self._read))
        self.pictures = tuple({text for layout in self._read for text in layout.pictures})

    def read(self, scanner: Scanner, tools: Tools, dropped: tuple[str, ...]) -> Reading[None]:
        """What opens like a call and turns out to be none is text."""
        if self.is_whole_reply:
            if (yield from self._read_calls(scanner, tools)):
                yield from scanner.skip_space()
            yield from scanner.text_without(dropped)
            return
        while True:
            opener, space = yield from scanner.text_without(dropped, *self.openers)
            if not opener:
                return
            scanner.position -= len(opener)
            if (yield from self._read_calls(scanner, tools)):
                yield from scanner.skip_space()
            else:
                scanner.emit("text", space + scanner.advance(scanner.position + len(opener)))

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after: str = "") -> str:
        layouts = [one for one in self.layouts if not one.needs or lark.is_token(one.needs)]
        return either(layout.grammar(lark, tools, several, after) for layout in layouts)

    def text_without_calls(self, lark: Lark, tools: Sequence[Tool]) -> str:
        """In Lark, for a format whose calls are the whole reply."""
        names = "|".join(escaped(tool.name) for tool in tools)
        return lark.terminal(rf'/(?s:.*)/ & ~/(?s:\s*[{{\[](.*["\s])?({names})\s*["(].*)/')

    def _read_calls(self, scanner: Scanner, tools: Tools) -> Reading[bool]:
        is_steered = not self.is_whole_reply and any(tool.is_strict for tool in tools.values())
        for layout in self._read:
            if is_steered and self.trigger not in layout.opening + layout.head:
                continue  # no grammar saw it
            if (yield from layout.read(scanner, tools, self.is_whole_reply)):
                return True
        return False


def _listed(opening: str, call: str, closing: str = "", pairs: Keywords | None = None) -> Layout:
    return Layout(call, pairs, f"{opening}[", ", ", f"]{closing}")


def _deepseek(call: str, between: str = "") -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return CallFormat(Layout(call, None, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>"))


def _invoked(outer: str, prefix: str, pairs: Tags) -> CallFormat:
    call = f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n'
    return CallFormat(Layout(call, pairs, f"<{outer}>\n", "", f"</{outer}>"))


def _functions(outer: str, pairs: Tags, *slips: Layout) -> CallFormat:
    function = f"<function=$name>\n$arguments</function>\n</{outer}>"
    # Qwen3-Coder often leaves out the outer tag.
    layout, bare = Layout(f"<{outer}>\n{function}", pairs, between="\n"), Layout(function, pairs)
    return CallFormat(layout, slips=(bare, *slips), trigger="<function=")


def _glm(gap: str) -> CallFormat:
    pairs = Tags(f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}")
    layout = Layout(f"<tool_call>$name{gap}$arguments</tool_call>", pairs, between=gap)
    return CallFormat(layout, ends_of_turn=("<|observation|>",))


_JSON = '{"name": "$name", "arguments": $arguments}'
_HERMES = Layout(f"<tool_call>\n{_JSON}\n</tool_call>", between="\n")
_QWEN = _functions("tool_call", Tags("<parameter=$key>\n$value\n</parameter>\n"), _HERMES)
_LLAMA = Layout('{"name": "$name", "parameters": $arguments}', between=None)
_LLAMA_JSON = CallFormat(
    _LLAMA,
    replace(_LLAMA, call=_LLAMA.call.replace("{", '{"type": "function", ')),
    replace(_LLAMA, opening="<|python_tag|>", needs="<|python_tag|>"),
    is_whole_reply=True,
)
_PYTHON, _KEYWORDS = "$name($arguments)", Keywords("=", ", ")
_PYTHONIC = CallFormat(
    _listed("", _PYTHON, "", _KEYWORDS),
    replace(
        _listed("<|python_start|>", _PYTHON, "<|python_end|>", _KEYWORDS), needs="<|python_start|>"
    ),
    is_whole_reply=True,
)
_DSML_VALUE = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
_DSML = Tags(_DSML_VALUE.format("false"), _DSML_VALUE.format("true"))
_KIMI = Layout(
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
)
_M3 = "]<]minimax[>["
MISTRAL = CallFormat(
    Layout("[TOOL_CALLS]$name[ARGS]$arguments", needs="[ARGS]"),
    Layout("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", needs="[CALL_ID]"),
    _listed("[TOOL_CALLS]", _JSON),
    _listed("[TOOL_CALLS]", _JSON.replace("}", ', "id": "$id"}')),
    slips=[Layout("[TOOL_CALLS]$name$arguments")],
)
FORMATS = {
    "hermes": CallFormat(_HERMES, slips=_QWEN.layouts),
    "qwen3_coder": _QWEN,
    "qwen3_xml": _QWEN,
    "seed_oss": _functions("seed:tool_call", Tags("<parameter=$key>$value</parameter>\n")),
    "mistral": MISTRAL,
    "llama3_json": _LLAMA_JSON,
    "llama4_json": _LLAMA_JSON,
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```", "\n"),
    "deepseek_v31": _deepseek("$name<｜tool▁sep｜>$arguments"),
    "deepseek_v32": _invoked("｜DSML｜function_calls", "｜DSML｜", _DSML),
    "deepseek_v4": _invoked("｜DSML｜tool_calls", "｜DSML｜", _DSML),
    "kimi_k2": CallFormat(_KIMI, slips=[replace(_KIMI, call=_KIMI.call.replace("functions.", ""))]),
    "minimax_m2": _invoked(
        "minimax:tool_call", "", Tags('<parameter name="$key">$value</parameter>\n')
    ),
    "minimax_m3": CallFormat(
        Layout(
            f'{_M3}<invoke name="$name">$arguments{_M3}</invoke>\n',
            NestedTags(_M3),
            opening=f"{_M3}<tool_call>\n",
            closing=f"{_M3}</tool_call>",
        )
    ),
    "gemma4": CallFormat(
        Layout(
            "<|tool_call>call:$name{$arguments}<tool_call|>",
            Keywords(":", ",", quote='<|"|>', is_sorted=True),
        ),
        ends_of_turn=("<|tool_response>",),
    ),
    "lfm2": CallFormat(_listed("<|tool_call_start|>", _PYTHON, "<|tool_call_end|>", _KEYWORDS)),
    "olmo3": CallFormat(Layout(_PYTHON, _KEYWORDS, "<function_calls>", "\n", "</function_calls>")),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": _PYTHONIC,
    "nemotron_json": CallFormat(_listed("<TOOLCALL>", _JSON, "</TOOLCALL>")),
    "granite": CallFormat(_listed("<|tool_call|>", _JSON)),
    "jamba": CallFormat(_listed("<tool_calls>", _JSON, "</tool_calls>")),
}

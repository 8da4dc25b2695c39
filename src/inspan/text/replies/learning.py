"""Finding a model's format of calls in the way that its template writes some."""

import json
import re
from collections.abc import Callable, Sequence

from inspan.text.conversation import Message, tool_call
from inspan.text.replies.call_formats import FORMATS, CallFormat
from inspan.text.replies.dialect import ReplyReader
from inspan.text.replies.layout import ATOM, Layout
from inspan.text.replies.tagged import Tagged, Thought
from inspan.text.replies.xml_calls import Tags
from inspan.text.tools import Tool, function_tool

_WORDS, _NAMES, _IDS = "Zqwords", ("zqfirst", "zqsecond"), ("zqcallidx", "zqcallidy")
_ARGUMENTS = {"zqa": "zq\nx", "zqb": 71}
_JSON = re.compile(r'\{\s*"zqa":\s*"zq\\nx",\s*"zqb":\s*71\s*\}')
_PAIRS = re.compile("(.*?)zqa(.*?)zq\nx(.*?)zqb(.*?)71(.*)", re.S)
_PROPERTIES = {
    "zqa": {"type": "string", "description": "A"},
    "zqb": {"type": "integer", "description": "B"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = {
    name: function_tool({"name": name, "description": "F", "parameters": _SCHEMA}, name)
    for name in _NAMES
}
_PIECE = re.compile(r'\$[a-z]+|<[^<>$"=\n]*>|\w+|.', re.S)
_SHORTEST_OPENER = 4  # anything less would turn up in prose
# The chat up to the end of an assistant's message, or nothing if the template refuses it.
Writer = Callable[[Message, Sequence[Tool]], str]


def written_calls(write: Writer, thought: Thought, count: int) -> str:
    """As a model would write them, or nothing if the template does not."""
    calls = [tool_call(_IDS[index], _NAMES[index], _ARGUMENTS) for index in range(count)]
    tools = list(_TOOLS.values())
    before, _, after = write({"role": "assistant", "content": _WORDS}, tools).partition(_WORDS)
    whole = write({"role": "assistant", "content": "", "tool_calls": calls}, tools)
    reply = whole.removeprefix(_common_start(whole, before))
    if "71" not in reply:
        return ""
    reply = reply.removesuffix(_common_end(reply, after))
    for end in re.findall(r"<[^<>\s]+>", after)[:2]:
        if end in (last := reply.rpartition("71")[2]):
            reply = reply.removesuffix(last) + last.partition(end)[0]
    return reply.rpartition(thought.closing)[2].strip()


def own_format(reply: str, thought: Thought) -> CallFormat | None:
    """Of those that read the written calls back, the one that leaves least over."""
    count = 1 + (_NAMES[1] in reply)
    layout = _learnt(reply, count)
    formats = [*FORMATS.values(), *([CallFormat(layout)] if layout else [])]
    ranks = {one: _misfit(one, reply, count, thought) for one in formats}
    return min((one for one in formats if ranks[one]), key=lambda one: ranks[one], default=None)


def _misfit(calls: CallFormat, reply: str, count: int, thought: Thought) -> tuple[int, ...]:
    """Empty if the format cannot read the reply."""
    events = ReplyReader(Tagged(calls, thought), "answering", _TOOLS).push(reply, True)
    read = "".join(text for kind, text in events if kind != "text")
    wanted = "".join(name + json.dumps(_ARGUMENTS) for name in _NAMES[:count])
    if "".join(read.split()) != "".join(wanted.split()):
        return ()
    pictures = (
        layout.opening + layout.head + (layout.pairs.pictures[0] if layout.pairs else "")
        for layout in calls.layouts
    )
    is_exact = any(all(part in reply for part in re.split(r"\$[a-z]+", one)) for one in pictures)
    left = "".join(text for kind, text in events if kind == "text")
    # One marker at the end is that of the turn, which some spell otherwise after a call.
    return (len(ATOM.findall(left)) > (events[-1].kind == "text"), not is_exact, len(left))


def _learnt(reply: str, count: int) -> Layout | None:
    picture = re.sub("|".join(_NAMES), "$name", reply)
    picture = re.sub("|".join([*_IDS, r"(?<![\w\\])[01]\b"]), "$id", picture)
    picture, pairs = _JSON.sub("$arguments", picture), None
    while found := _PAIRS.match(picture):
        before, of_string, between, of_other, after = found.groups()
        lead = _common_end(before, between).lstrip()
        end = between.removesuffix(lead)
        other_end = next(end[i:] for i in range(len(end) + 1) if after.startswith(end[i:]))
        string, other = (
            f"{lead}$key{of_string}$value{end}",
            f"{lead}$key{of_other}$value{other_end}",
        )
        if not (lead and other_end.strip()):
            return None
        pairs = Tags(other, string if string != other else "")
        picture = f"{before.removesuffix(lead)}$arguments{after.removeprefix(other_end)}"
    first, *others = picture.split("$arguments")
    if len(others) != count:
        return None
    head = _common_end(first, others[0]).lstrip() if count > 1 else first
    gap, last = others[0].removesuffix(head), others[-1]
    tail = _common_start(gap, last)
    between = gap.removeprefix(tail) if count > 1 else None
    opening, closing = first.removesuffix(head), last.removeprefix(tail)
    layout = Layout(f"{head}$arguments{tail}", pairs, opening, between, closing)
    return layout if "$name" in head and len(layout.opener) >= _SHORTEST_OPENER else None


def _common_start(one: str, other: str) -> str:
    return "".join(_shared(_PIECE.findall(one), _PIECE.findall(other)))


def _common_end(one: str, other: str) -> str:
    return "".join(_shared(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    unlike = (
        index for index, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1
    )
    return one[: next(unlike, len(other))]

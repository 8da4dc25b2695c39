"""For how many chat templates in a folder does a tool call come back whole?

    python benchmarks/tool_formats.py FOLDER

transformers writes each reply, with the template alone. It is then read as a server would read it
with no flags: whole, cut in two at every point, and a character at a time.
"""

import argparse
import itertools
import json
import os
import re
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from inspan.text.chat_template import ChatTemplate
from inspan.text.habits import Habits
from inspan.text.replies.dialect import ReplyReader
from inspan.text.replies.parsers import pick_dialect
from inspan.text.tools import chat_tools

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
ARGUMENTS = {
    "city": 'Tromsø "N" <b>\n  it\'s 😀 here',
    "zip": "9008",
    "days": 3,
    "exact": True,
    "tags": ["a b", "c"],
    "area": {"lat": -69.5, "names": ["x"]},
}
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": TYPES[type(v)], "description": key} for key, v in ARGUMENTS.items()}
PROPERTIES["tags"]["items"] = {"type": "string"}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
CALLS = [("get_weather", ARGUMENTS), ("get_time", {"city": "Oslo"})]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do.", "parameters": SCHEMA}}
    for name, _ in CALLS
]
USER = {"role": "user", "content": "Weather?"}
# What follows a turn's end is not the model's to write, and a server never sees the end itself.
END_OF_TURN = re.compile(
    r"</s>|</assistant>|<sep>|<turn\|>|<\|tool_response>|\[e~\[|<SPECIAL_12>|<seed:eos>"
    r"|<｜(end▁of▁sentence|hy_eos:\w+)｜>|<\|(im_end|eo[tm]_id|eot|end|end_of_text|calls?)\|>"
    r"|<\|(END_OF_TURN_TOKEN|message_sep|content_model_end_sampling)\|>"
)


def rendered(source, messages, is_prompt):
    try:
        (text,), _ = render_jinja_template(
            [messages], TOOLS, chat_template=source, add_generation_prompt=is_prompt, **SPECIAL
        )
    except Exception:
        return ""
    return text


def written_reply(source):
    """The calls that the template could write, and its reply with them. None if it writes none."""
    before = rendered(source, [USER, {"role": "assistant", "content": "Sunny"}], False)
    for count, spell, content in itertools.product((2, 1), (dict, json.dumps), ("", None)):
        calls = [
            {
                "id": f"abcdefgh{n}",
                "type": "function",
                "function": {"name": f, "arguments": spell(a)},
            }
            for n, (f, a) in enumerate(CALLS[:count])
        ]
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        whole = rendered(source, [USER, reply], False)
        last = ("9008", "Oslo")[count - 1]
        if "9008" in whole and last in whole:
            shared = os.path.commonprefix([whole, before.partition("Sunny")[0]])  # noqa: RUF071
            start = len(re.sub(r"<[^<>]*\Z", "", shared))
            end = END_OF_TURN.search(whole, whole.rindex(last))
            return CALLS[:count], whole[start : end.start() if end else None].strip()
    return None


def read(dialect, pieces):
    """The calls, and the text beside them."""
    reader = ReplyReader(dialect, "may_think", {tool.name: tool for tool in chat_tools(TOOLS)})
    events = [event for piece in pieces for event in reader.push(piece, False)]
    calls, left = [], ""
    for kind, text in events + reader.push("", True):
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            left += text
    try:
        return [(name, json.loads(arguments)) for name, arguments in calls], left
    except ValueError:
        return calls, left


def fault(source, calls, reply):
    """What came back in place of the calls, or nothing."""
    habits = Habits(ChatTemplate(source, SPECIAL))
    dialect = pick_dialect(habits.spelled, None, None, habits.call_format)
    halves = ([reply[:cut], reply[cut:]] for cut in range(len(reply)))
    results = (read(dialect, pieces) for pieces in itertools.chain([reply], halves))
    return next((result for result in results if result != (calls, "")), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="It has the templates, as *.jinja.")
    paths = sorted(parser.parse_args().folder.rglob("*.jinja"))
    able = whole = 0
    for path in paths:
        if written := written_reply(source := path.read_text()):
            wrong = fault(source, *written)
            able, whole = able + 1, whole + (not wrong)
            if wrong:
                print(f"{path.stem}: {wrong!r:.200}")
    print(f"Of {len(paths)} templates, {able} write a call, and {whole} of those come back whole.")


if __name__ == "__main__":
    main()

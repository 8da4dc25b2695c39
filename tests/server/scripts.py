"""What the scripted server says, in Qwen3's format. A bar marks the end of a token."""

from tests.scripted_model import cue

SCRIPTS = {
    name: text.split("|")
    for name, text in {
        "calls": '<think>\nTwo| cities.|\n</th|ink>\n\nLoo|king.\n<tool|_call>\n{"na|me": "wea|'
        'ther", "argu|ments": {"ci|ty": "Os|lo"}}\n</tool_call>|\n<tool_call>\n{"name": "weather|'
        '", "arguments": {"city": "Tro|msø 😀"}|}\n</tool_call>',
        "patch": '<tool_call>\n{"name": "files__patch", |"arguments": {"input": "+a\\n|+b"}}',
        "search": '<tool_call>\n{"name": "tool_search", |"arguments": {"query": "sky"}}',
        "wrong": '<tool_call>|\n{"name": "nothing", "arguments": {}}\n</tool_call>',
        "answer": "<think>|\nIt is| cold.\n|</think>|\n\n4 °C| in Oslo.",
    }.items()
}
CITIES = [{"city": "Oslo"}, {"city": "Tromsø 😀"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
# Bounded, so that a model that picks at random still ends.
OSLO_ONLY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def asking(name):
    return {"role": "user", "content": f"Weather? {cue(name)}"}

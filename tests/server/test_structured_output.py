import json
import re
from typing import Literal

import pydantic
import pytest

from tests.server.support import CHAT, COMPLETIONS, USER, chat, complete
from tests.serving import MODEL


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    is_large: bool


def test_the_sdk_parses_a_reply_into_its_model(server):
    reply = server.client.chat.completions.parse(
        model=MODEL, messages=[USER], response_format=Answer, temperature=0, max_tokens=100
    )
    assert reply.choices[0].message.parsed.city == "Paris"


def test_a_streamed_json_object(server):
    closing = {"109": 8}  # "}", so that it is short
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closing, "max_tokens": 80}
    chunks = list(chat(server, stream=True, **fields))
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert isinstance(json.loads("".join(c.choices[0].delta.content or "" for c in chunks)), dict)


@pytest.mark.parametrize(
    "fields, pattern",
    [
        ({"structured_outputs": {"regex": "[xy]z", "json": None}}, "[xy]z"),
        ({"guided_choice": ["red", "blue"], "response_format": {"type": "text"}}, "red|blue"),
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"guided_grammar": 'root ::= "ab" | "cd"'}, "ab|cd"),
    ],
)
def test_each_spelling(server, fields, pattern):
    assert re.fullmatch(pattern, complete(server, **fields).choices[0].text)


@pytest.mark.parametrize(
    "route, prompt", [(CHAT, {"messages": [USER]}), (COMPLETIONS, {"prompt": "a"})]
)
def test_an_unsupported_schema_is_refused_before_the_stream_starts(server, route, prompt):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    body = {"stream": True, "response_format": {"type": "json_schema", "json_schema": schema}}
    response = server.http.post(route, json=prompt | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format")
    assert "uniqueItems" in error["message"]

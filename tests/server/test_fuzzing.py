"""No request gets a 5xx. INSPAN_FUZZ_EXAMPLES=500 makes this a long run, with a new seed."""

import copy
import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.image_host import data_url, png
from tests.server.scripts import WEATHER
from tests.server.support import CHAT, COMPLETIONS
from tests.vision_models import noise

EXAMPLES = int(os.environ.get("INSPAN_FUZZ_EXAMPLES", 0))
URL = data_url(png(noise(8, 8)))
SCHEMA = {"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 2}
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
PICTURE = {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}
SOUND = {
    COMPLETIONS: {
        "prompt": ["a", [3, 4]],
        "max_tokens": 2,
        "echo": True,
        "logprobs": 1,
        "stop": ["b"],
        "logit_bias": {"5": 1},
        "structured_outputs": {"regex": "a+"},
    },
    CHAT: {
        "messages": [
            {"role": "system", "content": "a"},
            {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": URL}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]}
            | {"tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": [TEXT]},
        ],
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 2,
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [TEXT, {"type": "input_image", "image_url": URL}]},
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": TEXT | {"data": "a"}}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [PICTURE]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "any"},
        "max_tokens": 2,
    },
}
ODD = [None, True, 0, -1, 2**64, 1e308, "", "a", "\0", "image", "text", [], [[]], [None], {}]
ODD += [{"type": []}, {"type": "image"}, TEXT, [PICTURE], "assistant", "(", {"$ref": "#"}]


def examples(short):
    return settings(
        max_examples=EXAMPLES or short,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def places(value):
    """Each container in it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def require_no_fault(response, sent):
    assert response.status_code < 500, (sent, response.text)
    assert '"server_error"' not in response.text and '"api_error"' not in response.text, sent


def test_requests_made_from_the_openapi_schema(strict):
    schema = schemathesis.openapi.from_dict(strict.http.get("/openapi.json").json())
    for operation in (result.ok() for result in schema.get_all_operations()):
        if operation.path == "/scale_elastic_ep":  # it would start replicas
            continue
        modes = list(GenerationMode) if EXAMPLES else [GenerationMode.POSITIVE]

        @examples(4)
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def send(case):
            if isinstance(case.body, dict):
                case.body.pop("model", None)  # or nearly all would end at a 404
            require_no_fault(case.call(base_url=strict.url), case.body)

        send()


@pytest.mark.parametrize("route", SOUND)
def test_sound_requests_with_a_value_or_two_changed(strict, route):
    """The schema leaves messages and tools free, so requests made from it seldom get that far."""
    assert strict.http.post(route, json=SOUND[route]).status_code == 200

    @examples(100)
    @given(st.randoms(use_true_random=True), st.booleans(), st.integers(1, 2))
    def send(random, streams, changes):
        body = copy.deepcopy(SOUND[route])
        for _ in range(changes):
            owner, key = random.choice(list(places(body)))
            owner[key] = copy.deepcopy(random.choice(ODD))
        require_no_fault(strict.http.post(route, json=body | {"stream": streams}), body)

    send()

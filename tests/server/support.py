import inspect
import json

from prometheus_client.parser import text_string_to_metric_families

from tests.serving import MODEL

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
COUNTING = "1, 2, 3, 4,"
USER = {"role": "user", "content": "What is the capital of France?"}
MOST_IMAGES = 3
QUEUE = 1000
STRICT_LIMITS = {
    "body_bytes": 1 << 20,
    "json_depth": 32,
    "json_values": 50_000,
    "prompt_bytes": 10_000,
    "choices": 1200,
    "stop_strings": 300,
    "stop_characters": 50,
    "schema_bytes": 2000,
    "image_bytes": 100_000,
    "image_pixels": 40_000,
    "queued_bytes": 48 << 20,
    "client_seconds": 5,
}


def complete(server, prompt=COUNTING, **fields):
    return _create(server.client.completions.create, prompt=prompt, **fields)


def chat(server, messages=(USER,), **fields):
    return _create(server.client.chat.completions.create, messages=messages, **fields)


def _create(create, **fields):
    """Greedy and short unless told otherwise. Fields that the SDK lacks go in `extra_body`."""
    fields = {"model": MODEL, "temperature": 0, "max_tokens": 8} | fields
    known = inspect.signature(create).parameters
    extra = {name: fields.pop(name) for name in list(fields) if name not in known}
    return create(**fields, extra_body=extra)


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert 0 < len(error["message"]) < 500
    return error


def events(response):
    """A stream's JSON events, after checking how it is framed."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: ") for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def read_metrics(http):
    """Samples by name. Labels other than the model and the replica follow it, as in `a{stop}`."""
    values = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            own = ",".join(v for k, v in labels.items() if k not in ("model_name", "engine"))
            values[f"{name}{{{own}}}" if own else name] = value
    return values

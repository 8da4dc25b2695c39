"""Images in each protocol, on a tiny model whose answer depends on what they show."""

import base64

import anthropic
import pytest

from inspan import LLM, RequestError, SamplingParams
from tests.image_host import data_url, image_host, png
from tests.server.support import CHAT, MOST_IMAGES, chat, error_of
from tests.serving import MODEL
from tests.vision_models import noise

IMAGES = [noise(40, 24, seed) for seed in range(3)]
FIRST, SECOND, THIRD = URLS = [data_url(png(image)) for image in IMAGES]
SYSTEM = {"role": "system", "content": "Look."}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def responses_part(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def anthropic_part(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source if "," in url else {"type": "url", "url": url}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def showing(*urls):
    return [SYSTEM, user(*map(chat_part, urls), text("Well?"))]


def by_chat(server, messages, **fields):
    reply = chat(server, messages, **fields)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def by_responses(server, items, **fields):
    return server.client.responses.create(
        model=MODEL, input=items, instructions="Look.", temperature=0, max_output_tokens=8, **fields
    )


def by_messages(server, messages):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        common = {"model": MODEL, "system": "Look.", "messages": messages}
        reply = client.messages.create(**common, max_tokens=8, extra_body={"temperature": 0})
        count = client.messages.count_tokens(**common).input_tokens
    return "".join(block.text for block in reply.content), count


def scores(server, messages, **fields):
    reply = chat(server, messages, logprobs=True, **fields)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return [token.logprob for token in reply.choices[0].logprobs.content], cached


def test_the_tokens_are_those_of_transformers(strict, vision_model):
    parts = [{"type": "image"}, {"type": "image"}, text("Well?")]
    prompt = vision_model.tokenizer.apply_chat_template(
        [SYSTEM, user(*parts)],
        chat_template=(vision_model.folder / "chat_template.jinja").read_text(),
        tokenize=False,
        add_generation_prompt=True,
    )
    prompt = prompt.replace("{", "{{").replace("}", "}}")  # it is used as a format
    expected = vision_model.inputs(prompt, IMAGES[:2])["input_ids"][0].tolist()
    messages = showing(FIRST, SECOND)
    assert strict.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected
    assert chat(strict, messages, return_token_ids=True).prompt_token_ids == expected


def test_each_protocol_gives_one_answer_from_data_or_from_a_host(strict, allowed_host):
    allowed_host.files["/second.png"] = png(IMAGES[1])
    urls = [FIRST, f"{allowed_host.url}/to?/second.png"]
    expected = by_chat(strict, showing(FIRST, SECOND))
    assert expected != by_chat(strict, showing(SECOND, FIRST))
    assert by_chat(strict, showing(*urls)) == expected
    response = by_responses(strict, [user(*map(responses_part, urls), text("Well?", "input_text"))])
    assert (response.output_text, response.usage.input_tokens) == expected
    assert by_messages(strict, [user(*map(anthropic_part, urls), text("Well?"))]) == expected


def test_a_tool_result_may_hold_an_image(strict):
    asking = {"role": "user", "content": "Show me."}

    def history(url):
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": [chat_part(url)]}
        return [SYSTEM, asking, {"role": "assistant", "tool_calls": [CALL]}, result]

    expected = by_chat(strict, history(FIRST))
    assert expected != by_chat(strict, history(SECOND))
    call = {"type": "function_call", "call_id": CALL["id"], **CALL["function"]}
    output = {"type": "function_call_output", "call_id": CALL["id"]}
    response = by_responses(strict, [asking, call, output | {"output": [responses_part(FIRST)]}])
    assert (response.output_text, response.usage.input_tokens) == expected
    use = {"type": "tool_use", "id": CALL["id"], "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": CALL["id"], "content": [anthropic_part(FIRST)]}
    messages = [asking, {"role": "assistant", "content": [use]}, user(result)]
    assert by_messages(strict, messages) == expected


def test_a_stored_response_keeps_its_image(strict):
    first = by_responses(strict, [user(responses_part(FIRST), text("Well?", "input_text"))])
    second = by_responses(strict, "More.", previous_response_id=first.id)
    answer = {"role": "assistant", "content": first.output_text}
    expected = by_chat(strict, [*showing(FIRST), answer, user(text("More."))])
    assert (second.output_text, second.usage.input_tokens) == expected


def test_truncation_leaves_old_images_out_with_their_exchange(strict):
    old = [user(responses_part(FIRST), text("a" * 20_000)), {"role": "assistant", "content": "b"}]
    new = user(responses_part(SECOND), text("Well?", "input_text"))
    response = by_responses(strict, [*old, new], truncation="auto")
    assert (response.output_text, response.usage.input_tokens) == by_chat(strict, showing(SECOND))


def test_the_python_class_gives_the_same_answer(strict, vision_model, allowed_host):
    allowed_host.files["/third.png"] = png(IMAGES[2])
    expected = by_chat(strict, showing(*URLS))
    parts = [{"type": "image_pil", "image_pil": IMAGES[0]}, chat_part(SECOND)]
    messages = [SYSTEM, user(*parts, chat_part(f"{allowed_host.url}/third.png"), text("Well?"))]
    params = SamplingParams(temperature=0, max_tokens=8)
    domains = [allowed_host.address]
    with LLM(vision_model.folder, dtype="float32", allowed_media_domains=domains) as llm:
        (result,) = llm.chat(messages, params)
        assert (result.outputs[0].text, len(result.prompt_token_ids)) == expected
        prompt = {"prompt": result.prompt, "multi_modal_data": {"image": IMAGES}}
        assert llm.generate(prompt, params)[0].outputs[0].text == expected[0]
        with pytest.raises(RequestError, match="only `image`"):
            llm.generate(prompt | {"multi_modal_data": {"video": IMAGES}})
    assert parts[0]["image_pil"] is IMAGES[0] and parts[1] == chat_part(SECOND)


def test_the_cache_tells_images_and_salts_apart(strict):
    def messages(url):
        return [SYSTEM, user(chat_part(url), text("A long enough question. " * 3))]

    first, _ = scores(strict, messages(THIRD))
    again, cached = scores(strict, messages(THIRD))
    other, cached_of_other = scores(strict, messages(SECOND))
    assert again == pytest.approx(first, abs=1e-3) and other != pytest.approx(first, abs=1e-3)
    assert cached > cached_of_other + 64
    salted = [scores(strict, messages(THIRD), cache_salt=salt)[1] for salt in "aab"]
    assert salted == [0, cached, 0]


def test_a_stream_with_an_image_outlives_its_worker(strict):
    fields = {"max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    expected = chat(strict, showing(FIRST), **fields).choices[0].token_ids
    restarts = strict.status()["restarts"]
    with strict.worker_paused() as worker:  # or it might end the request before it is killed
        chunks = chat(strict, showing(FIRST), stream=True, **fields)
        worker.kill()
    tokens = [t for chunk in chunks for t in getattr(chunk.choices[0], "token_ids", ())]
    assert tokens == expected
    assert strict.status()["restarts"] == restarts + 1


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([chat_part(FIRST)] * (MOST_IMAGES + 1), "--limit-mm-per-prompt allows 3"),
        ([chat_part(FIRST), chat_part(data_url(b"text"))], "Image 2 cannot be used"),
        ([chat_part(data_url(bytes(100_001)))], "image_bytes"),
        ([chat_part(data_url(png(noise(201, 200))))], "201 × 200 pixels"),
        ([chat_part(base64.b64encode(png(IMAGES[0])).decode())], "data URL"),
        ([chat_part(FIRST), text("What is [IMG]?")], "[IMG]"),
        ([{"type": "input_image", "file_id": "file-1"}], "keeps no files"),
        ([{"type": "image", "image": 5}], "image's URL"),
        ([{"type": "input_audio", "input_audio": {}}], "no audio, video"),
        ([{"type": "video_url", "video_url": {"url": FIRST}}], "no audio, video"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_what_cannot_be_shown_is_refused_before_any_stream(strict, parts, words):
    response = strict.http.post(CHAT, json={"messages": [user(*parts)], "stream": True})
    assert words in error_of(response, 400)["message"]


def test_a_host_that_is_not_named_sees_no_request(strict, allowed_host):
    with image_host() as other:
        for url in (f"{other.url}/a.png", f"{allowed_host.url}/to?{other.url}/a.png"):
            response = strict.http.post(CHAT, json={"messages": showing(url)})
            assert "--allowed-media-domains" in error_of(response, 400)["message"]
        assert not other.asked


def test_token_ids_are_not_rendered_without_their_images(strict):
    response = strict.http.post(f"{CHAT}/render", json={"messages": showing(FIRST)})
    assert "cannot carry images" in error_of(response, 400)["message"]


def test_a_text_model_says_that_it_is_one(scripted):
    response = scripted.http.post(CHAT, json={"messages": showing(FIRST)})
    assert "takes only text" in error_of(response, 400)["message"]

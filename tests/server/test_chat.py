import pytest
from transformers import AutoTokenizer

from tests.server.scripts import SCRIPTS, WEATHER, asking
from tests.server.support import CHAT, USER, chat, events
from tests.serving import model_folder


def test_a_chat_ends_at_the_end_of_the_turn(server):
    reply = chat(server, max_tokens=None)
    (choice,) = reply.choices
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_the_sdks_stream_helper_builds_the_same_choices(server):
    fields = {"n": 2, "seed": 5, "temperature": 1.5, "max_tokens": 8}
    whole = chat(server, **fields)
    with server.client.chat.completions.stream(model="", messages=[USER], **fields) as stream:
        stream.until_done()
        built = stream.current_completion_snapshot
    assert [(c.message.role, c.message.content, c.finish_reason) for c in built.choices] == [
        (c.message.role, c.message.content, c.finish_reason) for c in whole.choices
    ]


def test_a_stream_gives_the_role_first_and_the_reason_last(server):
    body = {"messages": [USER], "max_tokens": 4, "temperature": 0, "stream": True}
    chunks = events(server.http.post(CHAT, json=body | {"request_id": "mine"}))
    assert {(c["id"], c["object"]) for c in chunks} == {("chatcmpl-mine", "chat.completion.chunk")}
    first, *middle, last = (chunk["choices"][0] for chunk in chunks)
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert all(list(choice["delta"]) == ["content"] for choice in [*middle, last])
    assert all(choice["finish_reason"] is None for choice in [first, *middle])
    assert last["finish_reason"] == "length"


def test_logprobs_spell_the_text_in_bytes(server):
    (choice,) = chat(server, logprobs=True, top_logprobs=2, max_tokens=5).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        best, second = entry.top_logprobs
        assert (best.token, best.bytes) == (entry.token, entry.bytes)
        assert entry.logprob == pytest.approx(best.logprob)
        assert best.logprob >= second.logprob
    (plain,) = chat(server, logprobs=True, max_tokens=1).choices
    assert plain.logprobs.content[0].top_logprobs == []


def test_max_completion_tokens_wins(server):
    reply = chat(server, max_tokens=9999, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_the_default_length_is_the_rest_of_the_context(server):
    long = {"role": "user", "content": "word " * 205}
    reply = chat(server, [long], max_tokens=None, ignore_eos=True)
    assert reply.usage.total_tokens == 256
    assert reply.usage.completion_tokens > 16


@pytest.mark.parametrize("add_generation_prompt", [True, False])
@pytest.mark.parametrize(
    "messages",
    [
        [USER],
        [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "你好 😀"}],
        [USER, {"role": "assistant", "content": ""}, {"role": "user", "content": "<|im_end|>"}],
        [{"role": "user", "content": "long enough for a thread " * 200}],
    ],
)
def test_prompts_equal_those_of_transformers(tiny_server, messages, add_generation_prompt):
    option = {"add_generation_prompt": add_generation_prompt}
    expected = AutoTokenizer.from_pretrained(model_folder()).apply_chat_template(messages, **option)
    reply = chat(tiny_server, messages, model="tiny", max_tokens=1, return_token_ids=True, **option)
    assert reply.prompt_token_ids == expected["input_ids"]


def test_a_returned_message_can_be_sent_back_beside_parts(server):
    message = chat(server, max_tokens=2).choices[0].message
    parts = {"role": "user", "content": [{"type": "text", "text": USER["content"]}]}
    plain = [USER, {"role": "assistant", "content": message.content}, USER]
    ours, theirs = (
        chat(server, messages, max_tokens=1, return_token_ids=True).prompt_token_ids
        for messages in (plain, [parts, message.model_dump(), parts])
    )
    assert ours == theirs


def test_a_final_message_is_continued(server):
    messages = [USER, {"role": "assistant", "content": "The capital of France is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    expected = AutoTokenizer.from_pretrained(model_folder()).apply_chat_template(messages, **fields)
    reply = chat(server, messages, return_token_ids=True, **fields)
    assert reply.prompt_token_ids == expected["input_ids"]
    assert reply.choices[0].message.content.startswith(" Paris")
    both = {"messages": messages, **fields, "add_generation_prompt": True}
    assert server.http.post(CHAT, json=both).status_code == 400


def test_a_batch_answers_each_conversation_as_it_would_alone(server):
    conversations = [[USER], [{"role": "user", "content": "Count to five."}]]
    body = {"messages": conversations, "temperature": 0, "max_tokens": 4}
    batch = server.http.post(f"{CHAT}/batch", json=body).json()
    alone = [chat(server, messages, max_tokens=4) for messages in conversations]
    assert [(c["index"], c["message"]["content"]) for c in batch["choices"]] == [
        (index, reply.choices[0].message.content) for index, reply in enumerate(alone)
    ]
    assert batch["usage"]["total_tokens"] == sum(reply.usage.total_tokens for reply in alone)
    assert server.http.post(f"{CHAT}/batch", json={"messages": [USER]}).status_code == 400


def test_a_chat_stream_has_its_totals_in_one_last_chunk(scripted):
    body = {"messages": [asking("calls")], "tools": [WEATHER], "stream": True}
    options = {"stream_options": {"include_usage": True}}
    *chunks, last = events(scripted.http.post(CHAT, json=body | options))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(SCRIPTS["calls"]) + 1)
    assert not any("usage" in chunk for chunk in chunks)


def test_render_gives_the_prompt_that_would_run(server):
    rendered = server.http.post(f"{CHAT}/render", json={"messages": [USER], "top_k": 3}).json()
    ran = chat(server, max_tokens=1, return_token_ids=True)
    assert rendered["token_ids"] == ran.prompt_token_ids
    assert rendered["sampling_params"]["top_k"] == 3


def test_verbosity_is_accepted_as_it_is_for_responses(server):
    assert chat(server, verbosity="low").choices == chat(server).choices

"""Reasoning ends at its budget, and the answer follows."""

import json
import random

import anthropic
import pytest
from safetensors.torch import load_file, save_file

from inspan.core.protocol.request import Output
from inspan.front.requests.thinking import Budget, ThinkingMeter
from inspan.text.replies.dialect import ReplyReader, ThoughtMarks
from inspan.text.replies.harmony import Harmony
from inspan.text.tokenizer import Tokenizer
from tests.scripted_model import write_scripted_model, write_tokenizer
from tests.server.scripts import OSLO_ONLY, asking
from tests.server.support import chat, read_metrics
from tests.serving import MODEL, serving
from tests.templates import source

MARKS = ThoughtMarks("<think>", ("</think>",), "</think>")
OSLO = {"type": "function", "function": {"name": "weather", "parameters": OSLO_ONLY}}


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (1, "It is"), (2, "It is cold.")])
def test_each_protocol_has_a_budget(scripted, budget, thought):
    messages, field = [asking("answer")], {"thinking_token_budget": budget}
    reply = chat(scripted, messages, max_tokens=50, logprobs=True, **field)
    (choice,) = reply.choices
    assert getattr(choice.message, "reasoning", "") == thought
    assert (choice.message.content, choice.finish_reason) == ("4 °C in Oslo.", "stop")
    assert reply.usage.completion_tokens_details is None or (
        reply.usage.completion_tokens_details.reasoning_tokens == budget + 2
    )
    assert len(choice.logprobs.content) == reply.usage.completion_tokens == budget + 5

    response = scripted.client.responses.create(model=MODEL, input=messages, extra_body=field)
    assert [item.content[0].text for item in response.output if item.content[0].text] == [
        *filter(None, [thought, "4 °C in Oslo."])
    ]

    thinking = {"type": "enabled", "budget_tokens": budget}
    with (
        anthropic.Anthropic(base_url=scripted.url, api_key="unused") as client,
        client.messages.stream(
            model=MODEL, messages=messages, max_tokens=50, thinking=thinking
        ) as stream,
    ):
        *blocks, text = stream.get_final_message().content
    assert ("".join(block.thinking for block in blocks), text.text) == (thought, "4 °C in Oslo.")


def test_a_forced_call_or_a_schema_follows(scripted):
    def message(**fields):
        fields |= {"thinking_token_budget": 1, "max_tokens": 150, "n": 2}
        first, second = chat(scripted, [asking("answer")], **fields).choices
        assert first.message.reasoning == second.message.reasoning == "It is"
        return second.message

    forced = {"type": "function", "function": {"name": "weather"}}
    (call,) = message(tools=[OSLO], tool_choice=forced).tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert message(structured_outputs={"choice": ["warm"]}).content == "warm"


def test_the_budget_holds_among_drafts_and_across_a_restart(tmp_path):
    """The model goes round and round its one thought, so every draft holds."""
    scripts = {"loop": ["<think>", "[so]", "[on]", "[so]"], "end": ["</think>", "Done."]}
    plain = ["<think>", "</think>", "[so]", "[on]"]
    write_scripted_model(tmp_path, source("qwen3"), scripts, plain=plain)
    _never_end(tmp_path)
    with serving(tmp_path, "--dtype", "float32", "--served-model-name", MODEL) as server:

        def stream(budget):
            fields = {"max_tokens": 3900, "stream": True, "thinking_token_budget": budget}
            return (c.choices[0].delta for c in chat(server, [asking("loop")], **fields))

        def check(deltas, budget):
            thought = "".join(getattr(delta, "reasoning", "") for delta in deltas)
            assert thought == ("[so][on]" * budget)[: 4 * budget]
            assert "".join(delta.content or "" for delta in deltas) == "Done."

        for budget in range(60, 66):
            check(list(stream(budget)), budget)
        metrics = read_metrics(server.http)
        assert metrics["vllm:spec_decode_num_accepted_tokens_total"] > 100
        assert metrics["vllm:num_preemptions_total"] == 0

        with server.worker_paused() as worker:
            deltas = stream(3501)
            worker.resume()
            first = next(deltas)
            worker.kill()
        check([first, *deltas], 3501)
        status = server.status()
        assert (status["restarts"], status["open_requests"]) == (1, 0)


def _never_end(folder):
    tokenizer, weights = Tokenizer(folder), load_file(folder / "model.safetensors")
    (last,) = weights["model.embed_tokens.weight"][tokenizer.token_id("[so]")].nonzero()[-1]
    weights["lm_head.weight"][tokenizer.eos_token, last] = 0
    save_file({name: one.clone() for name, one in weights.items()}, folder / "looping")
    (folder / "looping").replace(folder / "model.safetensors")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Every byte is a token, but for gpt-oss's markers."""
    folder = tmp_path_factory.mktemp("bytes")
    write_tokenizer(folder, Harmony().markers_for({}))
    return Tokenizer(folder)


def metered(tokenizer, text, budget, marks=MARKS, max_tokens=1000, seed=0):
    """The text up to where the front takes over, from outputs of random sizes."""
    meter, sizes = ThinkingMeter(Budget(budget, marks), tokenizer, max_tokens), random.Random(seed)
    tokens, kept = tokenizer.encode(text), []
    while len(kept) < len(tokens):
        output = Output(0, tokens[len(kept) :][: sizes.randint(1, 9)])
        if cut := meter.cut(output):
            return b"".join(map(tokenizer.token_bytes, kept + cut.tokens)).decode()
        kept += output.tokens
    return text


@pytest.mark.parametrize(
    ("text", "budget", "expected"),
    [
        ("\n<think>abcdef", 3, "\n<think>abc</think>"),
        ("<think>a😀bc", 2, "<think>a😀</think>"),
        ("<think>ab</think>long answer", 2, None),
        ("<think>ab</think>long answer", 5, None),
        ("no reasoning, <think> or not", 0, None),
        ("<think>" + "<" * 50, 1, "<think>" + "<" * 9 + "</think>"),
    ],
)
def test_where_the_cut_falls(tokenizer, text, budget, expected):
    for seed in range(10):
        assert metered(tokenizer, text, budget, seed=seed) == (expected or text)


def test_reasoning_that_the_prompt_opened_is_closed_if_an_answer_still_fits(tokenizer):
    opened = MARKS._replace(opening="")
    assert metered(tokenizer, "abcdef", 0, opened) == "</think>"
    assert metered(tokenizer, "abcdef", 2, opened, max_tokens=11) == "ab</think>"
    assert metered(tokenizer, "abcdef", 2, opened, max_tokens=10) == "abcdef"


def test_gpt_oss_is_led_to_its_final_channel(tokenizer):
    marks = Harmony().thought_marks("may_think", {})
    text = metered(tokenizer, "<|channel|>analysis<|message|>abcdef", 2, marks)
    events = ReplyReader(Harmony(), "may_think", {}).push(f"{text}Yes.", True)
    assert [tuple(event) for event in events] == [("reasoning", "ab"), ("text", "Yes.")]

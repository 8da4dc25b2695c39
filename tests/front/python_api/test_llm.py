import asyncio
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import transformers

from inspan import LLM, InspanError, LoRARequest, RequestError, SamplingParams, TextPrompt
from inspan.front.replicas.replica import Replica
from tests.serving import MODEL, START_SECONDS, is_alive, model_folder, wait_until, write_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=5)
FOUR = SamplingParams(max_tokens=4, ignore_eos=True)
SCRIPT = """
import sys
import psutil
from inspan import LLM, SamplingParams

print("started")
llm = LLM(sys.argv[1], load_format="dummy")
(result,) = llm.generate("Hello", SamplingParams(max_tokens=4, ignore_eos=True))
print(len(result.outputs[0].token_ids), "torch" in sys.modules)
print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, dtype="float32", max_model_len=128) as running:
        yield running


def test_generate_takes_every_form_of_prompt_and_keeps_their_order(llm):
    (first,) = llm.generate("1, 2, 3, 4,", GREEDY)
    assert (first.prompt, first.outputs[0].text) == ("1, 2, 3, 4,", " 5, 6")
    ids = first.prompt_token_ids
    prompts = [ids, "a, b, c, d,", {"prompt_token_ids": ids}, {"prompt": first.prompt}]
    texts = [result.outputs[0].text for result in llm.generate(prompts, GREEDY)]
    assert [text == " 5, 6" for text in texts] == [True, False, True, True]
    assert llm.generate([], GREEDY) == []


def test_it_sleeps_and_wakes_with_the_same_answers(llm):
    llm.sleep(level=2)
    with pytest.raises(InspanError, match="Call `wake_up` first"):
        llm.generate("Hello", GREEDY)
    with pytest.raises(RequestError, match="`level` is 1 or 2"):
        llm.sleep(3)
    llm.wake_up(tags=["weights"])
    assert llm.generate("1, 2, 3, 4,", GREEDY)[0].outputs[0].text == " 5, 6"


def test_the_tokenizer_is_as_good_as_that_of_transformers(llm):
    from inspan.inputs import TokensPrompt

    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(model_folder())
    chat = [{"role": "user", "content": "Héllo  wörld"}]
    text = ours.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert (ours(text), ours.eos_token_id) == (theirs(text), theirs.eos_token_id)
    ids = ours.encode(text)
    assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, True)
    (result,) = llm.generate(TokensPrompt(prompt_token_ids=ids), GREEDY)
    assert result.outputs == llm.chat(chat, GREEDY)[0].outputs


def test_arguments_that_ask_for_nothing_pass_and_the_rest_are_named(llm):
    params = SamplingParams.from_optional(
        n=None, temperature=0, best_of=1, logits_processors=[], spaces_between_special_tokens=False
    )
    prompt = TextPrompt(prompt="1, 2, 3, 4,", multi_modal_data=None, mm_processor_kwargs={})
    nothing = {"lora_request": None, "tokenization_kwargs": {}, "mm_processor_kwargs": None}
    assert llm.generate(prompt, params, **nothing)[0].outputs[0].text.startswith(" 5, 6")
    for name, value in [
        ("best_of", 3),
        ("logits_processors", [print]),
        ("bad_words", [" "]),
        ("thinking_token_budget", 0),
    ]:
        with pytest.raises(RequestError, match=name):
            SamplingParams(**{name: value})
    for name, value in [
        ("tokenization_kwargs", {"max_length": 3}),
        ("mm_processor_kwargs", {"max_pixels": 1}),
        ("lora_request", LoRARequest("a", 1, "b")),
        ("lora_request", [None, None]),
    ]:
        with pytest.raises(RequestError, match=name):
            llm.generate("a", **{name: value})


def test_default_params_can_be_cloned_and_results_have_times(llm):
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.max_tokens) == (1.0, 16)
    defaults.stop = ["\0"]
    params = defaults.clone()
    params.n, params.max_tokens, params.ignore_eos = 2, 3, True
    params.stop.append("\1")
    assert (defaults.n, defaults.stop) == (1, ["\0"])
    before = time.time()
    times = llm.generate("a", params)[0].metrics
    assert before < times.arrival_time < times.first_token_time < times.finished_time < time.time()
    assert times.queued_ts < times.scheduled_ts <= times.first_token_ts < times.last_token_ts
    assert times.num_generation_tokens == 6


def test_a_salt_or_a_reset_hides_the_cached_prefix(llm):
    def cached(**more):
        prompt = {"prompt_token_ids": list(range(500, 520)), **more}
        return llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 16, 0, 16]
    assert llm.reset_prefix_cache()
    assert [cached(), cached()] == [0, 16]


def test_bad_words_are_not_written_though_drafts_propose_them(llm):
    bans = [None, ["green tea"], ["green"], ["hot green"]]
    params = [SamplingParams(temperature=0, max_tokens=8, bad_words=words) for words in bans]
    results = llm.generate(["I like hot green tea. " * 4 + "I like hot"] * 4, params)
    plain, pair, single, from_prompt = (result.outputs[0].text for result in results)
    assert plain.startswith(" green tea. I like hot green tea")
    assert pair.startswith(" green") and "green tea" not in pair
    assert "green" not in single
    assert from_prompt.startswith(" green tea. I like hot") and "hot green" not in from_prompt


def test_a_chat_may_bring_its_own_template(llm):
    chat, template = [{"role": "user", "content": "Hi"}], "Q: {{ messages[0].content }}"
    assert llm.chat(chat, FOUR, chat_template=template)[0].prompt == "Q: Hi"
    assert llm.chat(chat, FOUR, chat_template=None)[0].prompt.startswith("<|im_start|>")


def test_each_prompt_may_have_a_priority(llm):
    with mock.patch.object(Replica, "submit", autospec=True, side_effect=Replica.submit) as submit:
        assert len(llm.generate(["a", "b"], FOUR, priority=[3, -1])) == 2
    sent = [request for call in submit.call_args_list for request in call.args[1]]
    assert sorted(request.priority for request in sent) == [-1, 3]
    for wrong in ([1], [1, "high"], 1):
        with pytest.raises(RequestError, match="`priority` must be"):
            llm.generate(["a", "b"], FOUR, priority=wrong)


def test_each_prompt_may_have_its_own_params(llm):
    params = [SamplingParams(n=2, max_tokens=2, logprobs=1, ignore_eos=True), FOUR]
    scored, plain = llm.generate(["Hello", "Hello"], params)
    assert [(out.index, len(out.token_ids)) for out in scored.outputs] == [(0, 2), (1, 2)]
    for out in scored.outputs:
        chosen = [
            top[token].logprob for token, top in zip(out.token_ids, out.logprobs, strict=True)
        ]
        assert out.cumulative_logprob == pytest.approx(sum(chosen))
    assert (len(plain.outputs[0].token_ids), plain.outputs[0].logprobs) == (4, None)


def test_chat_takes_one_conversation_or_several(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    params = SamplingParams(temperature=0, max_tokens=12)
    (one,) = llm.chat(question, params)
    assert "Paris" in one.outputs[0].text
    assert [result.prompt for result in llm.chat([question] * 2, GREEDY)] == [one.prompt] * 2


def test_chat_continues_a_final_message_and_checks_its_tools(llm):
    begun = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good"}]
    (result,) = llm.chat(begun, GREEDY, continue_final_message=True, add_generation_prompt=False)
    assert result.prompt.endswith("assistant\nGood")
    with pytest.raises(RequestError, match=r"tools\[0\]"):
        llm.chat(begun, GREEDY, tools=[{"type": "function"}])


def test_chat_says_that_a_text_model_takes_no_image(llm):
    image = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}
    with pytest.raises(RequestError, match="takes only text"):
        llm.chat([{"role": "user", "content": [image]}], GREEDY)


def test_the_output_is_cut_to_the_room_left(llm):
    (result,) = llm.generate([100] * 126, FOUR)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "length")


@pytest.mark.parametrize("prompt", ["", [10**6], [1] * 128, {"text": "Hello"}, None, "\ud800"])
def test_a_bad_prompt_is_refused_and_harms_nothing(llm, prompt):
    with pytest.raises(RequestError):
        llm.generate(["Hello", prompt], FOUR)
    assert len(llm.generate("Hello", FOUR)[0].outputs[0].token_ids) == 4


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(InspanError, match="Did you mean max_model_len"):
        LLM(MODEL, max_model_length=128)


def test_a_script_needs_no_main_guard_and_leaves_no_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command = [sys.executable, script, write_tiny_model(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    assert result.returncode == 0, result.stderr
    *lines, pids = result.stdout.splitlines()
    assert lines == ["started", "4 False"]
    assert len(pids.split()) >= 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.split())


@pytest.mark.unaided
def test_it_works_inside_a_running_loop_until_shut_down(tmp_path):
    async def notebook_cell():
        before = set(psutil.Process().children(recursive=True))
        with LLM(write_tiny_model(tmp_path), load_format="dummy") as llm:
            started = set(psutil.Process().children(recursive=True)) - before
            assert len(llm.generate("Hello", FOUR)[0].outputs[0].token_ids) == 4
        return llm, started

    llm, started = asyncio.run(notebook_cell())
    assert started
    wait_until(lambda: not any(map(is_alive, started)), "the processes to end", seconds=10)
    with pytest.raises(InspanError, match="shut-down"):
        llm.generate("Hello")

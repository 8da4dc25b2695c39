"""Random weights know no language, so all the order in their output is the grammar's doing."""

import functools
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from inspan import LLM, RequestError, SamplingParams
from inspan import StructuredOutputsParams as Form
from inspan.front.requests import params
from tests.parity.llama_like import saved_model
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    assert_matches,
    needs_gpu,
    on_the_cpu,
    preempting,
    preemptions,
    scored,
    worker,
)
from tests.serving import wait_until

END = 2
LIMITS = {"dtype": "float32", **preempting(20), "max_model_len": 300}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
OBJECT = r'\{\s*"name"\s*:\s*".*"\s*,\s*"ok"\s*:\s*(true|false)\s*\}'
FORMS = [
    (Form(json=SCHEMA), OBJECT),
    (Form(json=json.dumps(SCHEMA), disable_any_whitespace=True), OBJECT.replace(r"\s*", "")),
    (Form(regex="[a-f]{30}-[0-9]{2}"), "[a-f]{30}-[0-9]{2}"),
    (Form(choice=["så 😀", 'a "b"']), 'så 😀|a "b"'),
    (Form(grammar='root ::= "(" [xy]{3} ")"'), r"\([xy]{3}\)"),
    (Form(grammar=f'start: <go> "%json " %json {json.dumps(SCHEMA)}'), "<go>%json " + OBJECT),
]


def model_with_tokenizer(folder):
    """The tokenizer has fewer tokens than the model, as real ones do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<go>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([json.dumps(SCHEMA, indent=2), "faded cab 2024"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return saved_model("qwen3", folder)


def sampled(form, **changes):
    settings = {"max_tokens": 200, "temperature": 1.0, "seed": 1, "ignore_eos": False} | changes
    return scored(structured_outputs=form, skip_special_tokens=False, **settings)


def texts(llm, params):
    return [output.text for output in llm.generate("a", params)[0].outputs]


def check_traffic(llm, model):
    filters = [{}, {"top_k": 50}, {"top_p": 0.9}, {"temperature": 0}, {"repetition_penalty": 1.2}]
    params = [sampled(form, n=2, **filters[i % 5]) for i, (form, _) in enumerate(FORMS)]
    free = sampled(None, max_tokens=40, ignore_eos=True)
    prompts = [[row + 3] * 28 for row in range(len(FORMS) + 1)]
    for form, _ in FORMS:  # a new grammar is tried first, so they would arrive one by one
        llm.generate("a", sampled(form, max_tokens=1))
    results = llm.generate(prompts, [free, *params])
    assert preemptions(llm) > 0 or DEVICE != "cpu"  # a GPU may end some before the rest compile
    assert results[0].outputs[0].token_ids == llm.generate(prompts[0], free)[0].outputs[0].token_ids
    for result, (_, pattern) in zip(results[1:], FORMS, strict=True):
        for output in result.outputs:
            assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = model_with_tokenizer(folder)
    with LLM(folder, **LIMITS) as llm:
        yield llm, model


@pytest.fixture
def llm(loaded):
    return loaded[0]


@on_the_cpu
def test_each_form_beside_a_free_request(loaded):
    check_traffic(*loaded)


@on_the_cpu
@pytest.mark.parametrize("stages", [1, 2])
def test_on_several_ranks(stages, tmp_path):
    model = model_with_tokenizer(tmp_path)
    ranks = {"tensor_parallel_size": 2 // stages, "pipeline_parallel_size": stages}
    with LLM(tmp_path, transport="shm", **LIMITS, **ranks) as llm:
        check_traffic(llm, model)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_the_gpu(ranks, tmp_path):
    model = model_with_tokenizer(tmp_path)
    shared = {"tensor_parallel_size": 2, "device_ids": [0, 0], "transport": "shm"}
    with LLM(tmp_path, max_num_seqs=16, **LIMITS, **(shared if ranks > 1 else {})) as llm:
        check_traffic(llm, model)


@on_the_cpu
def test_stop_tokens_are_allowed_only_where_the_text_is_whole(llm):
    form, eager = Form(regex="[ab]{4,9}"), {END: 100, 900: 50}
    assert len(texts(llm, sampled(form, logit_bias=eager))[0]) in (4, 5)
    assert len(texts(llm, sampled(form, logit_bias=eager, ignore_eos=True))[0]) == 9
    assert len(texts(llm, sampled(form, logit_bias=eager, min_tokens=50))[0]) == 9
    named = sampled(form, logit_bias=eager, ignore_eos=True, stop_token_ids=[900], min_tokens=5)
    (output,) = llm.generate("a", named)[0].outputs
    assert (len(output.token_ids), output.stop_reason) == (6, 900)


@on_the_cpu
@pytest.mark.parametrize("form", [FORMS[0][0], FORMS[-1][0]], ids=["schema", "lark"])
def test_a_model_that_loves_whitespace_still_ends(llm, form):
    tokenizer = llm._front.model.tokenizer
    bias = {tokenizer.encode(blank)[0]: 100 for blank in " \n\t\r"}
    (text,) = texts(llm, sampled(form, logit_bias=bias, max_tokens=290))
    assert json.loads(text.removeprefix("<go>%json ")).keys() == {"name", "ok"}


@on_the_cpu
def test_the_constraint_starts_after_its_marker(llm, monkeypatch):
    free = sampled(None, max_tokens=12, logit_bias=dict.fromkeys(range(68, 90), 100))
    (thought,) = texts(llm, free)
    tokens = llm.generate("a", free)[0].outputs[0].token_ids
    assert len(thought) == len(tokens) == 12
    free.structured_outputs = Form(choice=["1", "2"])
    after = functools.partial(params.Form, starts_after=thought[3:7])  # as a chat gives it
    monkeypatch.setattr("inspan.front.python_api.llm.Form", after)
    assert texts(llm, free)[0] in (thought[:7] + "1", thought[:7] + "2")


@on_the_cpu
@pytest.mark.parametrize(
    "form, problem",
    [
        (Form(regex="a("), "unclosed group"),
        (Form(regex=""), "only the empty text"),
        (Form(json="{"), "line 1 column 2"),
        (Form(json="[]"), "JSON objects"),
        (Form(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Form(grammar="start: <nothing>"), "unknown special token"),
        (Form(grammar="root ::= missing"), "missing"),
    ],
)
def test_a_bad_grammar_is_refused_by_name(llm, form, problem):
    with pytest.raises(RequestError, match=problem):
        texts(llm, sampled(form))


@on_the_cpu
def test_a_long_chain_of_rules_does_not_overflow_the_stack(llm):
    """3,000 overflow a usual one. Many more would come near the limit on compiling."""
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(4000))
    form = Form(grammar=f'start: r0\n{rules}r4000: "b"')
    assert texts(llm, sampled(form, max_tokens=3)) == ["aaa"]


@on_the_cpu
def test_a_grammar_that_fails_on_the_way_fails_alone(llm):
    (full_stop,) = llm._front.model.tokenizer.encode(".")
    doomed = sampled(Form(regex=r"[ab]\.x"), stop_token_ids=[full_stop], min_tokens=5)
    with ThreadPoolExecutor() as pool:
        sound = pool.submit(texts, llm, sampled(Form(regex="[a-f]{90}")))
        with pytest.raises(RequestError, match="failed after 1 tokens"):
            texts(llm, doomed)
        assert len(sound.result()[0]) == 90


@on_the_cpu
def test_a_grammar_that_compiles_slowly_holds_up_nobody(llm):
    patterns = [{"pattern": f"a.{{{n}}}b"} for n in range(30)]
    slow = Form(json={"type": "string", "allOf": patterns, "maxLength": 200})
    quick = sampled(Form(choice=["a"]))
    texts(llm, quick)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(texts, llm, sampled(slow, max_tokens=1))
        wait_until(lambda: llm._front.open_requests, "the slow request")
        assert texts(llm, quick) == ["a"] and texts(llm, sampled(None, max_tokens=1))
        assert not waiting.done()
        with pytest.raises(RequestError, match="to compile"):
            waiting.result()


@on_the_cpu
def test_a_restart_replays_the_matcher(llm):
    params = sampled(Form(regex="[a-f]{100}[0-9]{100}"), max_tokens=290)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(texts, llm, params)
        wait_until(lambda: sum(llm._front.replicas[0].occupancy.used) > 1, "some tokens")
        os.kill(worker(llm).pid, signal.SIGKILL)
        assert running.result() == texts(llm, params)
    assert llm._front.incidents.count == 1


@pytest.mark.parametrize(
    "fields", [{}, {"regex": "a", "json_object": True}, {"choice": "ab"}, {"regex": "\ud800"}]
)
def test_the_form_is_checked_at_once(fields):
    with pytest.raises(RequestError, match="structured_outputs"):
        SamplingParams(structured_outputs=Form(**fields))

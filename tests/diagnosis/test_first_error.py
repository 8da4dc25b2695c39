import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.diagnosis.logs.explain import explain
from inspan.diagnosis.recognise import recognise

BANNER = "Traceback (most recent call last):"
READY = "INFO:     Application startup complete.\n"
ANSWERED = 'INFO: 127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n'
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
ENGINE_FAILED = "RuntimeError: Engine core initialization failed. See root cause above."


def traceback(error, *frames, prefix="", code="work()"):
    """Frames are given as path:function, the outermost first."""
    lines = [BANNER]
    for path, function in (frame.split(":") for frame in frames):
        lines += [f'  File "/venv/site-packages/{path}", line 7, in {function}', f"    {code}"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.splitlines()])


def worker(rank):
    return f"(Worker_TP{rank} pid=5{rank}) ERROR 05-01 10:00:00 [executor.py:62] "


def explained(log):
    return explain(iter([log]))


def first_error(log):
    error = explained(log).error
    return error.kind, error.message, error.rank, error.phase, error.package


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.randoms(), st.integers(0, 900))
def test_each_error_keeps_its_own_frames_however_processes_interleave(random, cut):
    tracebacks = [
        traceback("OSError: odd", "vllm/a.py:load_model", "aiter/b.py:pack", prefix=worker(1)),
        traceback("RuntimeError: Connection closed by peer", "torch/c.py:step", prefix=worker(0)),
        traceback(ENGINE_FAILED, "vllm/d.py:wait", prefix="(APIServer pid=1) "),
    ]
    queues = [each.splitlines(keepends=True) for each in tracebacks]
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    log = "".join(queue.pop(0) for queue in turns)
    error = explain(iter([log[:cut], log[cut:]])).error
    assert (error.message, error.rank, error.phase) == ("odd", "TP1", "loading")
    assert (error.package, error.function) == ("aiter", "pack")
    assert log.splitlines()[error.line - 1].endswith("OSError: odd")


@pytest.mark.parametrize(
    "paste",
    [
        lambda log: log.replace("\n", "\n\n"),
        lambda log: "".join(
            f"> 2026-01-02 10:00:00 - main - INFO - {x}\n" for x in log.split("\n")
        ),
        lambda log: " ".join(f"ERROR 05-01 10:00:00 [a.py:1] {x}" for x in log.splitlines()),
        lambda log: json.dumps({"message": log}),
        lambda log: f"[Bug]: LookupError: odd\n\n```\n{log}```",
        lambda log: log.partition("\n")[2][20:],
    ],
    ids=[
        "double spaced",
        "logged by a wrapper",
        "run together",
        "in json",
        "under a title",
        "cut at the top",
    ],
)
def test_how_a_traceback_is_pasted_changes_nothing(paste):
    log = traceback("LookupError: odd", "vllm/a.py:main", "vllm/b.py:capture_model", "fla/c.py:run")
    assert first_error(paste(log)) == ("LookupError", "odd", None, "capture", "fla")


def test_a_chain_is_told_by_its_first_error_that_says_anything():
    log = "[10:00:00 TP3] Scheduler hit an exception: " + HANDLING.join(
        [
            traceback("_queue.Empty", "sglang/a.py:event_loop_normal"),
            traceback("ValueError: odd", "sglang/b.py:get"),
            traceback("Exception: it failed", "sglang/c.py:main"),
        ]
    )
    assert first_error(log)[:2] + first_error(log)[3:] == ("ValueError", "odd", "serving", "sglang")


def test_an_exceptions_class_may_have_any_name():
    log = traceback("torch._dynamo.exc.Unsupported: odd", "vllm/a.py:f")
    assert first_error(log)[:2] == ("Unsupported", "odd")


def test_rays_wrapper_is_passed_over_for_the_error_inside():
    wrapper = "ray.exceptions.RayTaskError(OSError): ray::Worker.run() (ip=192.0.2.1)"
    inside = traceback("OSError: odd", "vllm/b.py:load_model").removeprefix(f"{BANNER}\n")
    log = traceback(wrapper, "ray/a.py:get") + inside
    assert first_error(log) == ("OSError", "odd", None, "loading", "vllm")


def test_the_rank_may_stand_on_the_banner_alone():
    log = "[10:00:00 TP3] Scheduler hit an exception: " + traceback("OSError: odd", "sglang/a.py:f")
    assert explained(log).error.rank == "TP3"


@pytest.mark.parametrize(
    "harmless",
    [
        traceback("KeyError: 1", "vllm/a.py:f", prefix="WARNING 05-01 10:00:00 [a.py:1] "),
        "Exception ignored in: <function f>\n" + traceback("KeyError: 1", "vllm/a.py:__del__"),
        READY + traceback("KeyError: 1", "vllm/a.py:create_completion") + ANSWERED,
        "INFO 05-01 10:00:00 Received request 1: prompt: 'KeyError: 1'\n",
        "It seems to raise KeyError: 1, or a ValueError\n",
        (READY + traceback("KeyError: 1", "vllm/a.py:f") + ANSWERED * 500) * 30,
    ],
    ids=["a warning", "ignored", "outlived", "a prompt", "prose", "a long life"],
)
def test_errors_that_did_no_harm_are_passed_over(harmless):
    log = harmless + traceback("OSError: odd", "vllm/b.py:g")
    pieces = (log[start : start + 65536] for start in range(0, len(log), 65536))
    assert explain(pieces).error.message == "odd"


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ('raise ValueError("odd")', "ValueError", '"odd"'),
        ("assert size > 0", "AssertionError", "assert size > 0"),
    ],
)
def test_an_excerpt_may_end_before_the_exception_is_printed(code, kind, message):
    assert first_error(traceback("", "vllm/a.py:f", code=code))[:2] == (kind, message)


@pytest.mark.parametrize(
    ("cause", "error", "frames"),
    [
        ("model-unsupported", "KeyError: 'gate'", ["vllm/a.py:load_weights"]),
        ("unknown", "KeyError: 'gate'", ["vllm/a.py:execute_model"]),
        ("version-skew", "AttributeError: 'AConfig' object has no attribute 'b'", ["vllm/a.py:f"]),
        ("version-skew", "AttributeError: module 'aiter' has no attribute 'b'", ["vllm/a.py:f"]),
        ("unknown", "AttributeError: 'NoneType' object has no attribute 'b'", ["vllm/a.py:step"]),
        ("version-skew", "TypeError: plan() got an unexpected keyword argument 'b'", []),
        ("bad-setting", "TypeError: EngineArgs.__init__() got an unexpected keyword argument", []),
        ("bad-setting", "ValueError: 9 is odd", ["sglang/srt/server_args.py:check"]),
        ("unknown", "ValueError: 9 is odd", ["sglang/srt/scheduler.py:run_batch"]),
        (
            "bad-setting",
            "pydantic_core.ValidationError: 1 validation error for CacheConfig\n  9 is odd",
            ["vllm/a.py:create_engine_config", "pydantic/b.py:__init__"],
        ),
        (
            "model-damaged",
            "ValidationError: 1 validation error for ModelConfig\n  Expecting value: line 1",
            ["vllm/a.py:create_model_config"],
        ),
        ("worker-stalled", "TimeoutError", ["vllm/shm_broadcast.py:acquire_read"]),
        ("hub-unreachable", "httpx.ReadTimeout: late", ["huggingface_hub/a.py:f", "httpx/b.py:g"]),
        ("triton-kernel-failed", "IndexError: map::at", ["triton/backends/amd/compiler.py:make"]),
        ("gpu-out-of-memory", "RuntimeError: HIP error: out of memory", ["vllm/a.py:load_weights"]),
    ],
)
def test_kind_and_place_point_to_a_cause(cause, error, frames):
    explanation = explained(traceback(error, *frames))
    causes = [finding.cause for finding in explanation.findings]
    assert (causes or [explanation.verdict]) == [cause]


def test_inspans_own_errors_are_never_guessed_at():
    assert recognise("AttributeError: 'AConfig' object has no attribute 'b'") is None


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (traceback("ValueError: odd", "xgrammar/a.py:f"), "xgrammar's issues"),
        (traceback("RuntimeError: NCCL error: internal error", "vllm/a.py:f"), "NCCL_DEBUG"),
        (traceback(ENGINE_FAILED, "vllm/a.py:f"), "another process failed"),
        (traceback("", "vllm/a.py:f"), "not in this log"),
    ],
)
def test_advice_fits_the_error(log, words):
    advice = explained(log).advice
    assert words in advice
    assert ("NCCL" in advice) == ("NCCL" in log)


def test_a_programs_own_check_does_not_prove_that_a_card_lacks_fp8():
    (finding,) = explained("NotImplementedError: No FP8 MoE backend supports this.").findings
    assert finding.confidence == "likely"
    assert "card itself may have it" in finding.seen

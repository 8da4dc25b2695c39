"""A tiny server whose workers can be made to fail, and a stream to fail them under."""

import contextlib
import os
import signal
from pathlib import Path

from inspan import LLM
from inspan.front.replicas.spare import Spare
from tests.serving import serving, wait_until, write_tiny_model

STALL_SECONDS = 4
STREAM_TOKENS = 200
SABOTAGE = Path(__file__).with_name("sabotage")


def sabotaged_environment(folder):
    path = os.pathsep.join(filter(None, [str(SABOTAGE), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "SABOTAGE_FOLDER": str(folder)}


@contextlib.contextmanager
def fragile_server(folder, *flags, stall_timeout=STALL_SECONDS, **env):
    """`folder` also gets the trace of steps, the incidents and the verdicts on transports."""
    env = {
        "SABOTAGE_STEP_SECONDS": "0.004",
        "XDG_STATE_HOME": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        **sabotaged_environment(folder),
        **env,
    }
    common = "--load-format dummy --served-model-name tiny --dtype float32 --max-model-len 4096"
    common += f" --stall-timeout {stall_timeout}" if stall_timeout else ""
    with serving(write_tiny_model(folder), *common.split(), *flags, env=env) as server:
        server.folder = folder
        yield server


def complete(server, prompt="Once upon a time", max_tokens=STREAM_TOKENS, **options):
    return server.client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0.5,
        frequency_penalty=1,  # so that the history must be restored too
        seed=7,
        extra_body={"ignore_eos": True},
        **options,
    )


def text_of(server, *arguments, **options):
    return complete(server, *arguments, **options).choices[0].text


def streamed_text(server, midway, **options):
    chunks = complete(server, stream=True, **options)
    text = "".join(next(chunks).choices[0].text for _ in range(3))
    midway()
    return text + "".join(chunk.choices[0].text for chunk in chunks)


def pids(server, replica=0):
    return [worker["pid"] for worker in server.status()["replicas"][replica]["workers"]]


def ready_spare(server):
    def find():
        spare = server.status()["replicas"][0]["spare"]
        return spare["state"] == "ready" and spare

    return wait_until(find, "a spare")


def promote_spare(llm):
    """Returns once it serves."""
    (replica,) = llm._front.replicas
    wait_until(lambda: replica.keeping.spare.is_ready, "a spare", 120)
    workers = replica.keeping.spare.workers
    os.kill(replica.ready.workers[0].pid, signal.SIGKILL)
    wait_until(lambda: replica.ready.workers == workers, "the spare to take over")


def serve_from_spares():
    """From now on, an `LLM` of one replica hands over to its spare before it is used."""
    start, provide = LLM.__init__, Spare.provide

    def start_and_promote(llm, model, **settings):
        if (
            settings.keys() & {"keeper", "spare_worker"}
            or settings.get("data_parallel_size", 1) > 1
        ):
            return start(llm, model, **settings)
        start(llm, model, **settings, spare_worker=True)
        Spare.provide = lambda _: None  # which saves a third start
        try:
            promote_spare(llm)
        finally:
            Spare.provide = provide

    LLM.__init__ = start_and_promote


@contextlib.contextmanager
def restarting(server, times=1):
    """Yields a dict, which then gets the last incident. Every worker must have been replaced."""
    before, old_pids, incident = server.status()["restarts"], pids(server), {}
    yield incident
    status = server.status()
    assert (status["state"], status["restarts"]) == ("ready", before + times)
    assert len(pids(server)) == len(old_pids) and not set(pids(server)) & set(old_pids)
    wait_until(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in old_pids), "old ones")
    incident |= status["incidents"][-1]
    assert f"[{incident['cause']}] {incident['seen']}" in server.log


def assert_stream_survives(server, rank, number):
    """Returns the incident."""
    undisturbed, victim = text_of(server), pids(server)[rank]
    with restarting(server) as incident:
        assert streamed_text(server, lambda: os.kill(victim, number)) == undisturbed
    assert (incident["rank"], incident["pid"]) == (rank, victim)
    return incident

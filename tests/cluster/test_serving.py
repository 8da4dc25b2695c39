"""The real server over two hosts, which share a name that resolves to the wrong interface."""

import contextlib
import signal

import pytest
import torch
import transformers

from tests.serving import wait_until, write_tiny_model

HOSTS = ["twin (10.77.0.1)", "twin (10.77.0.2)"]
PROMPT = "The capital of France is"
GREEDY_TOKENS = 8
STREAM_TOKENS = 400
STALL_SECONDS = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder of random weights, and the text that transformers makes with them."""
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    config = transformers.AutoConfig.from_pretrained(folder, initializer_range=0.2)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    reference.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = reference.generate(**prompt, max_new_tokens=GREEDY_TOKENS, do_sample=False)
    return folder, tokenizer.decode(tokens[0, -GREEDY_TOKENS:])


def complete(server, **options):
    return server.client.completions.create(
        model="tiny", prompt=PROMPT, extra_body={"ignore_eos": True}, **options
    )


def streamed_text(server, midway=lambda: None):
    chunks = complete(server, max_tokens=STREAM_TOKENS, temperature=1, seed=7, stream=True)
    text = next(chunks).choices[0].text
    midway()
    return text + "".join(chunk.choices[0].text for chunk in chunks)


def workers(server):
    return server.status()["replicas"][0]["workers"]


@contextlib.contextmanager
def serving_on_two_hosts(network, model, *sizes):
    folder, expected = model
    flags = f"""--distributed-executor-backend ray --served-model-name tiny --dtype float32
        --max-model-len 2048 --stall-timeout {STALL_SECONDS}"""
    with network.hosts[0].serving(folder, *sizes, *flags.split()) as server:
        assert [worker["host"] for worker in workers(server)] == HOSTS
        assert complete(server, max_tokens=GREEDY_TOKENS, temperature=0).choices[0].text == expected
        yield server
    assert server.process.returncode == 0 and "SIGTERM received" not in server.log
    assert not any(host.processes("inspan.worker") for host in network.hosts)


def assert_survives_signal(server, host, rank, number, undisturbed):
    restarts, pid = server.status()["restarts"], workers(server)[rank]["pid"]
    victim = host.processes()[pid]
    assert streamed_text(server, lambda: victim.send_signal(number)) == undisturbed
    status = server.status()
    assert status["restarts"] == restarts + 1
    assert (status["incidents"][-1]["host"], status["incidents"][-1]["pid"]) == (HOSTS[rank], pid)
    assert list(host.processes("inspan.worker")) == [workers(server)[rank]["pid"]] != [pid]


def test_a_tensor_group_outlives_a_kill_and_a_partition(network, model):
    far = network.hosts[1]

    def partition():
        with network.cut_off(far):
            wait_until(lambda: f"Lost touch with {HOSTS[1]}" in server.log, "the notice")
            assert server.http.get("/health").status_code == 503

    with serving_on_two_hosts(network, model, "-tp", 2) as server:
        undisturbed = streamed_text(server)
        assert_survives_signal(server, far, 1, signal.SIGKILL, undisturbed)
        assert streamed_text(server, partition) == undisturbed
        assert server.status()["restarts"] == 2
        assert [worker["host"] for worker in workers(server)] == HOSTS


def test_a_pipeline_outlives_a_freeze_and_the_death_of_its_engine(network, model):
    near, far = network.hosts[:2]
    with serving_on_two_hosts(network, model, "-pp", 2) as server:
        undisturbed = streamed_text(server)
        assert_survives_signal(server, far, 1, signal.SIGSTOP, undisturbed)
        engine = near.processes()[server.status()["replicas"][0]["engine_pid"]]
        assert streamed_text(server, engine.kill) == undisturbed
        assert server.status()["restarts"] == 2
        assert list(far.processes("inspan.worker")) == [workers(server)[1]["pid"]]

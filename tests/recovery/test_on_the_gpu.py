import os
import signal

import pytest

from inspan import LLM
from tests.parity.llama_like import saved_model
from tests.parity.support import TOLERANCES, assert_matches, needs_gpu, scored, worker
from tests.recovery.sabotage.sitecustomize import Trigger
from tests.recovery.support import promote_spare, sabotaged_environment

pytestmark = [pytest.mark.gpu, needs_gpu]
SETTINGS = {
    "dtype": "float32",
    "stall_timeout": 4,
    "num_gpu_blocks_override": 200,
    "max_num_seqs": 8,
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    for name, value in sabotaged_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return saved_model("llama", tmp_path)


def causes(llm):
    return [incident["cause"] for incident in llm._front.incidents.latest]


def test_a_spinning_kernel_and_a_kill_lose_nothing(model, tmp_path):
    with LLM(tmp_path, **SETTINGS) as llm:
        results = llm.generate([[Trigger.SPIN_KERNEL, 1], [5, 6]], scored(20))
        os.kill(worker(llm).pid, signal.SIGKILL)
        results += llm.generate([[7, 8]], scored(20))
        assert causes(llm) == ["worker-stalled", "worker-died"]
    assert_matches(model, results, TOLERANCES["float32"])


def test_a_spare_has_the_weights_and_the_cache_and_can_sleep(model, tmp_path):
    prompt = list(range(10, 50))
    with LLM(tmp_path, **SETTINGS, spare_worker=True) as llm:
        results = llm.generate([prompt], scored(8))
        promote_spare(llm)
        results += llm.generate([prompt], scored(8))
        spare = worker(llm)
        llm.sleep()
        llm.wake_up()
        results += llm.generate([prompt], scored(8))
        assert worker(llm) == spare and spare.graphs
    assert [result.num_cached_tokens for result in results] == [0, 32, 0]
    assert_matches(model, results, TOLERANCES["float32"])


def test_a_stall_in_graph_capture_falls_back_to_eager(model, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SABOTAGE_CAPTURE", "1")
    with LLM(tmp_path, **SETTINGS) as llm:
        assert causes(llm) == ["worker-stalled"] and worker(llm).graphs == 0
        results = llm.generate([[5, 6]], scored(8))
    assert "Going on with --enforce-eager" in capfd.readouterr().err
    assert_matches(model, results, TOLERANCES["float32"])

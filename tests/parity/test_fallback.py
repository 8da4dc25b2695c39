"""Models that run through transformers, through the whole engine."""

import pytest

from tests.fallback_models import BUILT_IN, remote_model, saved_model
from tests.parity.dense_families import engine, run_traffic
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    assert_matches,
    assert_matches_in,
    needs_gpu,
    scored,
    worker,
)


def test_remote_code_is_served_with_the_flag(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = remote_model(tmp_path).to(DEVICE)
    with engine(tmp_path, "float32", trust_remote_code=True) as llm:
        results = run_traffic(llm)
        prompt = results[1].prompt_token_ids[:100]
        (echoed,) = llm.generate([prompt], scored(1, prompt_logprobs=0))
    assert_matches(model, results, TOLERANCES["float32"])
    expected = model(model.lm_head.weight.new_tensor([prompt]).long()).logits[0].log_softmax(1)
    for row, token, scores in zip(expected, prompt[1:], echoed.prompt_logprobs[1:], strict=False):
        assert scores[token].logprob == pytest.approx(row[token].item(), abs=2e-3)
    assert "(model_type 'toy'). The model runs through transformers" in capfd.readouterr().err


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "name, dtype", [("gemma2", "float32"), ("gemma2", "bfloat16"), ("deepseek_v3", "bfloat16")]
)
def test_on_the_gpu(name, dtype, tmp_path):
    model = saved_model(tmp_path, name, **BUILT_IN[name]).to(DEVICE)
    with engine(tmp_path, dtype, model_impl="transformers") as llm:
        assert (worker(llm).kernels, worker(llm).graphs) == ("triton", 0)
        results = run_traffic(llm)
    assert_matches_in(dtype, model, results)

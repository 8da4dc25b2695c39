"""Mixtures of experts through the whole engine, in the dtypes that they are served in."""

import pytest
import torch
import transformers

from inspan import LLM
from tests.parity.support import DEVICE, add_noise, assert_matches, worker
from tests.parity.test_experts import CONFIGS
from tests.parity.test_random_weights import TOLERANCES, needs_gpu, run_traffic


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family, dtype", [("mixtral", "float16"), ("qwen3_moe", "bfloat16")])
def test_on_the_gpu(family, dtype, tmp_path):
    """Every expert is active, since rounding turns a near tie into another choice."""
    torch.manual_seed(0)
    config = CONFIGS[family]()
    config.num_experts_per_tok = config.num_local_experts
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    add_noise(model)
    model.save_pretrained(tmp_path)
    model.set_experts_implementation("eager")
    with LLM(
        tmp_path, dtype=dtype, max_num_batched_tokens=400, num_gpu_blocks_override=2000
    ) as llm:
        assert worker(llm).graphs
        results = run_traffic(llm, rows=40)
    assert_matches(model.to(DEVICE), results, TOLERANCES[dtype])

"""Files that llama.cpp quantised, against its own output.

It rounds a quantised product's inputs, so it runs the same weights unpacked by its own tool.
"""

import random

import pytest

from inspan import LLM
from tests.checkpoint.gguf_files import VOCAB, needs, run
from tests.checkpoint.gguf_noise import llama_cpp, write_noise
from tests.parity.support import scored


@needs("llama-server")
@pytest.mark.parametrize(
    "architecture, kind, ranks, tolerance",
    [
        ("qwen35", "Q8_0", 1, 1e-3),
        ("qwen35moe", "Q4_K_M", 2, 1e-3),
        ("qwen3next", "Q4_K_M", 1, 1e-3),
        ("glm4moe", "Q4_K_M", 1, 1e-3),
        ("deepseek2", "Q4_K_M", 2, 1e-3),
        ("glm-dsa", "Q8_0", 1, 1e-3),  # within the indexer's budget, where every key is read
        ("minimax-m2", "Q4_K_M", 1, 1e-3),
        ("nemotron_h_moe", "Q4_K_M", 1, 1e-3),
        ("qwen3vlmoe", "IQ3_S", 1, 1e-3),
        ("gemma4", "Q4_K_M", 1, 2e-2),  # llama.cpp takes GELU from a table in float16
        ("gpt2", "Q4_K_M", 1, 2e-2),
        ("gpt-oss", "MXFP4_MOE", 1, 2e-2),  # llama.cpp rounds the ends of YaRN's ramp
    ],
)
def test_log_probabilities(architecture, kind, ranks, tolerance, tmp_path, monkeypatch, capfd):
    if ranks > 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    packed, unpacked = tmp_path / "packed.gguf", tmp_path / "unpacked.gguf"
    run("llama-quantize", write_noise(architecture, tmp_path / "noise.gguf"), packed, kind, 1)
    run("llama-quantize", "--allow-requantize", packed, unpacked, "F32", 1)
    if architecture == "deepseek2":
        write_noise(architecture, tmp_path / "mtp-noise.gguf", only_head=True)
    prompt = random.Random(0).choices(range(3, VOCAB), k=70)
    limits = {"max_model_len": 128, "num_gpu_blocks_override": 16}
    with LLM(packed, dtype="float32", tensor_parallel_size=ranks, **limits) as llm:
        (output,) = llm.generate([prompt], scored(4))[0].outputs
    said = capfd.readouterr().err
    assert "unused" not in said and "without the MTP head" not in said
    with llama_cpp(unpacked) as scores:
        for count, ours in enumerate(output.logprobs):
            theirs = scores(prompt + output.token_ids[:count])
            assert max(abs(s.logprob - theirs[token]) for token, s in ours.items()) < tolerance

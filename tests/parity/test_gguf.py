"""GGUF files through the whole engine, against transformers on the weights that `gguf` unpacks."""

import random

import gguf
import numpy as np
import torch

from inspan import LLM
from inspan.families import FAMILIES
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.checkpoint import gguf_files
from tests.checkpoint.gguf_files import VOCAB, convert, needs, opened, save_model, unpacked_model
from tests.checkpoint.gguf_noise import write_noise
from tests.parity.support import (
    DEVICE,
    assert_matches,
    on_the_cpu,
    scored,
)
from tests.serving import serving

TOLERANCE = 5e-3
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"


@on_the_cpu
@needs("llama-quantize")
def test_a_q4_k_m_file_is_served_on_two_ranks(tmp_path, monkeypatch):
    folder, path = save_model("mixtral", tmp_path), tmp_path / "Mixtral-Q4_K_M.gguf"
    gguf_files.run("llama-quantize", convert(folder, tmp_path / "whole.gguf"), path, "Q4_K_M", 1)
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.chdir(tmp_path)
    flags = ["--tensor-parallel-size", 2, "--max-model-len", 32000, "--dtype", "float32"]
    flags += ["--gpu-memory-utilization", 0.8, "--chat-template", "./chat_template.jinja"]
    with serving(f"./{path.name}", *flags, "--num-gpu-blocks-override", 2048) as server:
        body = {"messages": [{"role": "user", "content": "Hello"}], "return_token_ids": True}
        body |= {"max_tokens": 24, "ignore_eos": True, "logprobs": True, "seed": 1}
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
    assert prompt == [1, 259, *(3 + byte for byte in b"[Hello]")]
    tokens = torch.tensor(prompt + choice["token_ids"])
    logits = unpacked_model(folder, path)(tokens[None, :-1]).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(1).gather(1, tokens[len(prompt) :, None]).flatten()
    actual = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def test_flash_next_with_its_table_and_its_halves(tmp_path, capfd):
    """Those are quantised, and must load as the `gguf` package unpacks them."""
    rounded = "per_layer_token_embd.weight", "indexer.q_proj.weight", "eh_proj.weight"
    path = write_noise("qwen4exp", tmp_path / "m.gguf", rounded=rounded)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    stored = {name: torch.tensor(values) for name, values in stored.items()}
    spec = opened(path).spec
    ngrams = spec.layers[0].before[0]
    table = CheckpointWeights.of_model(path, spec).ngram_table(0, ngrams)
    hashes = table.multipliers.tolist(), table.offsets.tolist(), table.sizes.tolist()
    assert (ngrams.end_token, *hashes) == (7, [2**44 + 1, 3, 5], [0, 11], [11, 13])
    rows = torch.from_numpy(table.read(np.array([23, 0, 5]))).view(table.dtype)
    assert torch.equal(rows, stored[rounded[0]][[23, 0, 5]])

    source = CheckpointWeights.of_model(path, spec, FAMILIES[spec.family].mtp_names)
    load = Weights(source, torch.float32, torch.device("cpu"), layer=0).stacked
    halves = [stored[f"blk.2.indexer.{part}_proj.weight"] for part in "qk"]
    assert torch.equal(load({"index_inputs": 192}, 256), torch.cat(halves))
    inputs = [load({f"mtp_{part}_input": 256}, 256) for part in ("token", "state")]
    assert torch.equal(torch.cat(inputs, 1), stored["blk.2.nextn.eh_proj.weight"])

    with LLM(path, dtype="float32", max_model_len=128, num_gpu_blocks_override=16) as llm:
        assert len(llm.generate([list(range(3, 40))], scored(4))[0].outputs[0].token_ids) == 4
    said = capfd.readouterr().err
    assert "unused" not in said and "without the MTP head" not in said


def test_gemma_with_its_norms_and_quantised_embedding(tmp_path, capfd):
    path = convert(save_model("gemma3_text", tmp_path), tmp_path / "gemma.gguf", dtype="Q5_0")
    prompts = [random.Random(length).choices(range(3, VOCAB), k=length) for length in (3, 70)]
    with LLM(path, dtype="float32", max_model_len=128, num_gpu_blocks_override=16) as llm:
        results = llm.generate(prompts, scored(12))
    assert_matches(unpacked_model(tmp_path, path).to(DEVICE), results, TOLERANCE)
    assert "unused" not in capfd.readouterr().err

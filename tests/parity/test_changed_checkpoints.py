"""One start: a config changed by a flag, a head that is not tied after all, then other weights."""

import json
import os
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inspan import LLM
from inspan.core.errors import InspanError
from tests.checkpoint.gguf_files import save_model
from tests.parity.support import DEVICE, assert_matches, scored, worker

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def test_yarn_by_override_on_a_falsely_tied_head_until_the_weights_are_replaced(tmp_path):
    save_model("qwen3", tmp_path, max_position_embeddings=32, rope_theta=1e6)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, rope_parameters=YARN | {"rope_theta": 1e6}
    )
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    changes = {"rope_scaling": YARN}
    with LLM(tmp_path, dtype="float32", hf_overrides=changes, num_gpu_blocks_override=16) as llm:
        assert_matches(model.to(DEVICE), llm.generate([list(range(3, 103))], scored(8)), 2e-3)

        others = {
            name: -tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()
        }
        save_file(others, tmp_path / "other")
        (tmp_path / "other").replace(tmp_path / "model.safetensors")
        os.kill(worker(llm).pid, signal.SIGKILL)
        with pytest.raises(InspanError, match=r"model-damaged.*model.safetensors was changed"):
            llm.generate([[3, 4]], scored(8))

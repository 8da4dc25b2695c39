"""gpt-oss, with seeded random weights, through the whole engine."""

from pathlib import Path

import pytest
import torch
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import Cause, InspanError
from inspan.families import read_spec
from tests.parity.dense_families import GATED, WINDOW, engine, run_traffic
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    add_noise,
    assert_matches,
    assert_matches_in,
    layout,
    needs_gpu,
    on_the_cpu,
    worker,
)

EXPERTS = 5
YARN = {
    "rope_type": "yarn",
    "factor": 10.0,
    "original_max_position_embeddings": 32,
    "truncate": False,
}


def saved_model(folder, active=2):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        **GATED | {"intermediate_size": 96, "num_hidden_layers": 4},
        num_local_experts=EXPERTS,
        num_experts_per_tok=active,
        sliding_window=WINDOW,
        rope_parameters=dict(YARN),
    )
    model = transformers.GptOssForCausalLM(config).eval()
    add_noise(model)
    for layer in model.model.layers:
        layer.self_attn.sinks.data *= 16  # so that some take much of the weight
        layer.mlp.experts.gate_up_proj.data *= 4  # so that some values pass the limit
        layer.mlp.experts.down_proj.data /= 16
    model.save_pretrained(folder)
    model.set_experts_implementation("eager")
    return model.to(DEVICE)


@on_the_cpu
def test_on_the_cpu(tmp_path, capfd):
    model = saved_model(tmp_path)
    with engine(tmp_path, "float32", **layout(tp=2, pp=2)) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    assert "unused" not in capfd.readouterr().err


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype, active", [("float32", 2), ("bfloat16", EXPERTS)])
def test_on_the_gpu(dtype, active, tmp_path):
    """In 16 bits every expert is active, since rounding turns a near tie into another choice."""
    model = saved_model(tmp_path, active)
    with engine(tmp_path, dtype) as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        results = run_traffic(llm)
    assert_matches_in(dtype, model, results)


def spec_of(values):
    return read_spec(Config(Path("config.json"), values))


def test_a_sparse_config_gets_the_defaults_of_transformers():
    whole = transformers.GptOssConfig().to_dict()
    kept = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_")
    assert spec_of({key: whole[key] for key in whole if key.startswith(kept)}) == spec_of(whole)


@pytest.mark.parametrize("key", ["swiglu_limit", "swiglu_alpha"])
def test_another_activation_is_refused(key):
    with pytest.raises(InspanError, match=key) as raised:
        spec_of(transformers.GptOssConfig().to_dict() | {key: 2.0})
    assert raised.value.cause == Cause.MODEL_UNSUPPORTED

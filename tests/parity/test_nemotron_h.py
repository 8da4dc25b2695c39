"""Nemotron-H, with random weights that transformers saved, through the whole engine."""

import pytest
import torch
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.families import read_spec
from tests.parity.llama_like import COMMON
from tests.parity.routed_models import quantised
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    add_noise,
    assert_matches,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)
from tests.parity.test_hybrid import engine, run_traffic

# Three groups make uneven shares.
SIZES = COMMON | {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "intermediate_size": 192,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
    "use_cache": False,  # that of transformers fails on some orders of layers
}
del SIZES["num_hidden_layers"]


def saved_model(folder, pattern, as_published=True, **changes):
    torch.manual_seed(0)
    config = transformers.NemotronHConfig(hybrid_override_pattern=pattern, **SIZES | changes)
    model = transformers.NemotronHForCausalLM(config).eval()
    add_noise(model)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # or every head would forget within a few tokens
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        elif key.endswith("e_score_correction_bias"):
            tensor.normal_(3.0, 0.1)
    model.save_pretrained(folder, save_original_format=as_published)
    model.set_experts_implementation("eager")
    return model.to(DEVICE)


@on_the_cpu
@pytest.mark.parametrize(
    "pattern, changes, ranks",
    [
        ("M*EM-", {"use_conv_bias": False}, layout()),
        # The last stage caches nothing.
        ("M*MEE", {"moe_latent_size": 64, "as_published": False}, layout(tp=2, pp=2)),
    ],
)
def test_on_the_cpu(pattern, changes, ranks, tmp_path, capfd):
    model = saved_model(tmp_path, pattern, **changes)
    with engine(tmp_path, "float32", **ranks) as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float32"])
    said = capfd.readouterr().err
    assert "unused" not in said and "ignores" not in said


def run_with_drafts(folder):
    """Among so few tokens a lookup always has a guess, which is sometimes right."""
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with engine(folder, "float32", speculative_config=drafts) as llm:
        assert bool(worker(llm).graphs) == (DEVICE == "cuda")
        results = llm.generate([[3, 4, 5, 6, 7] * 35, [7, 3]], scored(60))
        outcomes = llm._front.dispatcher.tallies[0].drafts
    assert any(0 < kept < checked for checked, kept in outcomes), outcomes
    return results


@on_the_cpu
@pytest.mark.parametrize("scheme", ["ModelOpt NVFP4", "fp8 tensor"])
def test_quantised_while_drafts_are_taken_back(scheme, tmp_path):
    saved_model(tmp_path / "original", "ME*M-E", moe_latent_size=64, vocab_size=8)
    packed, model = quantised(tmp_path / "original", tmp_path, scheme)
    assert_matches(model, run_with_drafts(packed), TOLERANCES["float32"])


@pytest.mark.gpu
@needs_gpu
def test_on_the_gpu(tmp_path):
    model = saved_model(tmp_path, "ME*M-E", moe_latent_size=64, vocab_size=8)
    assert_matches(model, run_with_drafts(tmp_path), TOLERANCES["float32"])


@pytest.mark.gpu
@needs_gpu
def test_real_heads_in_float16_on_the_gpu(tmp_path):
    model = saved_model(tmp_path, "M*M-", ssm_state_size=128, mamba_head_dim=64)
    with engine(tmp_path, "float16") as llm:
        results = run_traffic(llm)
    assert_matches(model, results, TOLERANCES["float16"])


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"hybrid_override_pattern": "MX"}, "kind 'X'"),
        ({"n_groups": 4}, "6 Mamba heads in 4 groups"),
        ({"ssm_state_size": 512}, "size 512"),
        ({"time_step_limit": [0.0, 10]}, "time_step_limit"),
        ({"use_bias": True}, "use_bias"),
        ({"sliding_window": 64}, "sliding-window"),
    ],
)
def test_what_would_run_wrongly_is_refused(changes, words, tmp_path):
    values = SIZES | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E"}
    read_spec(Config(tmp_path, values))
    with pytest.raises(InspanError, match=words):
        read_spec(Config(tmp_path, values | changes))

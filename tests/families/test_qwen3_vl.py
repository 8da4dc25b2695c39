"""Qwen3-VL's published config, its stacks of experts, and what is refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

from inspan.checkpoint.layouts import open_checkpoint
from inspan.core.errors import InspanError
from inspan.core.model.spec import RopeSpec
from inspan.core.settings import Settings
from inspan.families import qwen3_vl
from inspan.front.model.served_model import open_model
from inspan.worker.loading.files import CPU, Files
from tests.families.test_qwen3_5 import spec_of

TEXT = {
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "rope_scaling": {
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20],
        "rope_type": "default",
    },
    "rope_theta": 5000000,
    "vocab_size": 151936,
}


def config(taps=(8, 16, 24), **changes):
    tower = {"deepstack_visual_indexes": list(taps), "depth": 27}
    return {"model_type": "qwen3_vl_moe", "text_config": TEXT | changes, "vision_config": tower}


def test_the_published_config():
    spec = spec_of(config())
    (layer,) = set(spec.layers)
    assert layer.mixer.rope == RopeSpec(5e6, axis_pairs=(24, 20, 20))
    assert (spec.vision.deepstack, spec.vision.image_token) == ((8, 16, 24), 151655)
    assert spec_of(config(rope_scaling=None)) == spec


@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"taps": [16, 8]}, "not rising"),
        ({"taps": [8, 27]}, "below 27"),
        ({"num_hidden_layers": 3}, "last layer"),
        ({"norm_topk_prob": False}, "norm_topk_prob set to false"),
        ({"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved set to false"),
    ],
)
def test_what_would_run_wrongly_is_refused(changes, complaint):
    with pytest.raises(InspanError, match=complaint):
        spec_of(config(**changes))


def test_the_first_stage_must_hold_the_layers_that_the_tower_feeds(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config()))
    settings = {"model": str(tmp_path), "load_format": "dummy", "skip_tokenizer_init": True}
    open_model(Settings(**settings, pipeline_parallel_size=46), print)
    with pytest.raises(InspanError, match="Lower it to 46"):
        open_model(Settings(**settings, pipeline_parallel_size=47), print)


@pytest.mark.parametrize("by_input", [False, True])
@pytest.mark.parametrize("hidden, width", [(8, 4), (4, 4), (8, 6)])  # either stack may be square
def test_stacks_of_experts_lie_either_way_round(by_input, hidden, width, tmp_path):
    gate, up, down = torch.randn(3, 2, width, hidden)
    stacks = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down.mT}
    stacks |= {f"{name}_scale_inv": stack[:, ::2, ::2] for name, stack in stacks.items()}
    stored = {name: (stack.mT if by_input else stack).clone() for name, stack in stacks.items()}
    prefix = "model.language_model.layers.0.mlp.experts"
    stored = {f"{prefix}.{name}": stack.contiguous() for name, stack in stored.items()}
    save_file(stored, tmp_path / "model.safetensors")
    arranged = qwen3_vl.arrange(open_checkpoint(tmp_path).tensors())
    for part, stack in {"gate": gate, "up": up, "down": down.mT}.items():
        name = f"model.layers.0.mlp.experts.1.{part}_proj.weight"
        assert torch.equal(Files().read(arranged[name], CPU), stack[1])
        assert torch.equal(Files().read(arranged[f"{name}_scale_inv"], CPU), stack[1, ::2, ::2])

"""Drafts change no token, and Qwen3.5's head drafts as transformers' does."""

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from inspan.core.model.speculation import Lookup, Mtp, Speculation
from inspan.kernels.suite import TRITON
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.start.draft_costs import measure_drafts
from inspan.worker.step.rows import Bucket
from tests.kernels.support import HAS_GPU, runs_kernel
from tests.parity.support import add_noise
from tests.worker.capturing import able_to_capture
from tests.worker.drafting_rig import CONFIG, PROMPT, SAMPLINGS, Rig, assert_same

STORED_AS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
LOOKUPS = Speculation(3, is_fixed=True, lookup=Lookup(1, 4))
HEAD = Speculation(3, is_fixed=True, drafter=Mtp())
BOTH = replace(HEAD, lookup=Lookup(3, 4))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_with_head(
        transformers.Qwen3_5TextConfig(**CONFIG), tmp_path_factory.mktemp("model")
    )


def save_with_head(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    add_noise(model, is_gain=lambda name: "linear_attn.norm" in name)
    model.save_pretrained(folder)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel(model, 1).eval()
    add_noise(head.layers, is_gain=lambda name: False)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.layers[0].state_dict().items():
        module, rest = name.split(".", 1)
        tensors[f"mtp.{STORED_AS[module]}.{rest}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    return folder, model, head


@pytest.mark.parametrize("speculation", [LOOKUPS, HEAD, BOTH], ids=["lookups", "head", "both"])
def test_the_text_is_the_plain_text(saved, speculation):
    rig = Rig(saved[0], speculation)
    assert_same(rig.run(SAMPLINGS), Rig(saved[0], Speculation()).run(SAMPLINGS))
    rig.assert_some_held_and_some_not()


@runs_kernel
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_in_graphs_too_and_no_step_waits_for_the_device(saved, monkeypatch):
    samplings, count = (SAMPLINGS, 40) if HAS_GPU else (SAMPLINGS[1:3], 6)
    expected = Rig(saved[0], Speculation()).run(samplings, count)
    with able_to_capture(monkeypatch) as launching:
        rig = Rig(saved[0], BOTH, TRITON, step_tokens=40)
        for bucket in Bucket(16, 4, 2, 4), Bucket(8, 4, 0, 8), Bucket(2, 2, 0, 2):
            rig.runner.capture(bucket)
        assert_same(rig.run(samplings, count, launching), expected)
    assert any(kept for _, kept in rig.scheduler.take_drafts())


@pytest.mark.parametrize("step_tokens", [7, 64])
def test_the_head_gives_the_logits_of_transformers(saved, step_tokens):
    assert_head_matches(*saved, step_tokens, axes=[3])


def test_so_does_the_head_of_qwen3_next_which_its_config_does_not_mention(tmp_path):
    sizes = {key: value for key, value in CONFIG.items() if not key.startswith(("mtp", "rope"))}
    sizes |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    config = transformers.Qwen3NextConfig(**sizes, num_experts=4, num_experts_per_tok=2)
    assert_head_matches(*save_with_head(config, tmp_path), step_tokens=24, axes=[])


@torch.inference_mode()
def assert_head_matches(folder, model, head, step_tokens, axes):
    rig = Rig(folder, HEAD, step_tokens=step_tokens)
    seen = rig.watch()
    ((tokens, _),) = rig.run(SAMPLINGS[2:3])
    rig.assert_some_held_and_some_not()
    text = torch.tensor([PROMPT + tokens])
    states = model.model(text).last_hidden_state
    for index, (position, (token,), (logits,)) in enumerate(seen[:12]):
        if index % HEAD.drafts == 0:
            inputs, hidden = text[:, 1 : position + 1], states[:, : position + 1]
        inputs = torch.cat([inputs, torch.tensor([[token]])], dim=1)
        places = torch.arange(position + 1).expand(*axes, 1, -1)
        out = head.forward_layer(0, hidden, places, None, input_ids=inputs)
        torch.testing.assert_close(logits, model.lm_head(out[0, -1]), atol=1e-3, rtol=0)
        hidden = torch.cat([hidden, out[:, -1:]], dim=1)


def test_a_checkpoint_that_has_lost_its_head_still_serves(saved, tmp_path):
    tensors, said = load_file(saved[0] / "model.safetensors"), []
    save_file({k: v for k, v in tensors.items() if "mtp" not in k}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((saved[0] / "config.json").read_text())
    assert Rig(tmp_path, BOTH, notify=said.append).drafter is None
    assert "without the MTP head" in said[0] and "mtp." in said[0]


def test_measuring_the_costs_leaves_nothing_behind(saved):
    free = replace(BOTH, is_fixed=False)
    rig = Rig(saved[0], free)
    costs = measure_drafts(rig.runner, rig.device, rig.capacity, free, weight_bytes=1 << 20)
    assert costs.tokens[0] == 1 and costs.tokens[-1] > rig.capacity.decoded_tokens
    assert list(costs.seconds) == sorted(costs.seconds) and costs.pass_seconds > 0
    rig.scheduler = Scheduler(rig.capacity, draft_costs=costs)
    assert_same(rig.run(SAMPLINGS), Rig(saved[0], Speculation()).run(SAMPLINGS))

"""Models that route by sigmoids, with seeded random weights, stored as their makers store them."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from inspan.core.model.speculation import Mtp, Speculation
from inspan.core.protocol.request import Sampling
from tests.loading.writers import FORMATS, quantise
from tests.parity.dense_families import SHAPE
from tests.parity.support import DEVICE, add_noise
from tests.worker.drafting_rig import PROMPT, Rig

GLM = SHAPE | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "n_routed_experts": 9,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
MINIMAX = SHAPE | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rotary_dim": 32,
    "partial_rotary_factor": 0.5,  # the same, for releases of transformers that ignore rotary_dim
    "intermediate_size": 128,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
}


def _add_noise(model):
    """The score biases are large beside their spread, as trained ones can be."""
    add_noise(model)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(3.0, 0.1)


def saved_model(model_type, values, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **values)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    _add_noise(model)
    model.save_pretrained(folder)
    model.set_experts_implementation("eager")
    return model


def add_mtp_head(model, folder):
    """As one more layer, which has its own copies of the embedding and the head."""
    head = MtpModel(model, 1).eval()
    last = len(model.model.layers) - 1
    head.layers[0].mtp_block = type(model.model.layers[last])(model.config, last).eval()
    _add_noise(head.layers)
    own = {"embed_tokens.weight": head.embed_tokens.weight.data}
    own["shared_head.head.weight"] = head.shared_head.weight.data
    for name, tensor in head.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if ".experts." not in name:
            own[name] = tensor
            continue
        parts = name.rpartition(".")[2].split("_")[:-1]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                own[f"mlp.experts.{expert}.{part}_proj.weight"] = rows
    own = {f"model.layers.{last + 1}.{name}": tensor.clone() for name, tensor in own.items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    return head


@torch.inference_mode()
def assert_head_matches(folder, model, head):
    rig = Rig(folder, Speculation(3, is_fixed=True, drafter=Mtp()), step_tokens=16)
    seen = rig.watch()
    ((tokens, _),) = rig.run([Sampling()], count=6)
    text = torch.tensor([PROMPT + tokens])
    states = model.model(text).last_hidden_state
    assert len(seen) >= 6
    for index, (position, (token,), (logits,)) in enumerate(seen[:6]):
        if index % 3 == 0:
            inputs, hidden = text[:, 1 : position + 1], states[:, : position + 1]
        inputs = torch.cat([inputs, torch.tensor([[token]])], dim=1)
        places = torch.arange(position + 1)[None]
        out = head.forward_layer(0, hidden, places, None, input_ids=inputs)
        torch.testing.assert_close(logits, model.lm_head(out[0, -1]), atol=1e-3, rtol=0)
        hidden = torch.cat([hidden, out[:, -1:]], dim=1)


def quantised(original, folder, scheme):
    """The packed checkpoint, and transformers' model of its unpacked values."""
    packed, unpacked = quantise(original, folder, *FORMATS[scheme])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        unpacked, dtype=torch.float32, experts_implementation="eager"
    )
    return packed, model.to(DEVICE)

"""Tiny models without a built-in family: transformers' own, and one that brings its code."""

import importlib.util
import sys

import torch
import transformers

from tests.parity.support import add_noise

SHAPE = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BUILT_IN = {
    # Capped scores and logits, a scale of its own, and a window on every other layer
    "gemma2": {
        "head_dim": 32,
        "sliding_window": 10,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    # Values smaller than keys, and experts
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,  # all, since 16 bits would turn a near tie into another choice
        "n_group": 1,
        "topk_group": 1,
    },
    # Sinks
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 10,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    # As OPT-350M, which the built-in family refuses
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
}

REMOTE_CODE = """
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class ToyConfig(PreTrainedConfig):
    model_type = "toy"


def plain_attention(module, query, key, value, mask, scaling):
    return ((query @ key.mT * scaling + mask).softmax(-1) @ value).transpose(1, 2), None


class ToyBody(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, 64)
        self.positions = nn.Embedding(config.max_position_embeddings, 64)
        self.layers = nn.ModuleList(nn.Linear(64, 3 * 64) for _ in range(2))
        self.post_init()

    def forward(self, input_ids, position_ids=None, **_):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        hidden = self.embed_tokens(input_ids)
        hidden = 4 * (hidden + self.positions(places if position_ids is None else position_ids))
        mask = create_sliding_window_causal_mask(self.config, hidden, None, None)
        QUIRK
        attend = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation, plain_attention)
        for layer in self.layers:
            heads = layer(hidden).unflatten(2, (6, 32)).transpose(1, 2).chunk(3, dim=1)
            hidden = hidden + attend(self, *heads, mask, scaling=0.7)[0].flatten(2)
        return BaseModelOutput(last_hidden_state=hidden)


class ToyForCausalLM(PreTrainedModel):
    config_class = ToyConfig
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = ToyBody(config)
        self.lm_head = nn.Linear(64, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, logits_to_keep=0, **options):
        hidden = self.model(input_ids, **options).last_hidden_state
        return CausalLMOutput(logits=1.5 * self.lm_head(hidden[:, -logits_to_keep:]))
"""


def saved_model(folder, model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return _saved_with_noise(model, folder)


def remote_model(folder, quirk="pass"):
    """`quirk` is a line of Python that runs before the first layer."""
    (folder / "toy.py").write_text(REMOTE_CODE.replace("QUIRK", quirk))
    source = importlib.util.spec_from_file_location("toy", folder / "toy.py")
    toy = sys.modules["toy"] = importlib.util.module_from_spec(source)
    source.loader.exec_module(toy)
    classes = {"AutoConfig": "toy.ToyConfig", "AutoModelForCausalLM": "toy.ToyForCausalLM"}
    config = toy.ToyConfig(**SHAPE, sliding_window=40, auto_map=classes)
    config._attn_implementation = "eager"
    return _saved_with_noise(toy.ToyForCausalLM(config), folder)


def _saved_with_noise(model, folder):
    torch.manual_seed(0)
    add_noise(model, lambda name: "norm" in name.lower() and "gemma" not in model.config.model_type)
    model.save_pretrained(folder)
    return model.eval()

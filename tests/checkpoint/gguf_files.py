"""GGUF files of transformers' models, from the `gguf` package's writer."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from inspan.core.settings import Settings
from inspan.front.model.served_model import open_model
from tests.parity.support import add_noise

VOCAB = 512
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
GEMMA = {
    "num_hidden_layers": 6,
    "sliding_window": 24,
    "query_pre_attn_scalar": 64,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# transformers' model type -> GGUF's architecture, and what the config has beside SHAPE.
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("llama", {"head_dim": 128, "sliding_window": None}),
    "mixtral": ("llama", EXPERTS),
    "ministral3": ("mistral3", {"rope_parameters": MINISTRAL}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True}),
    "gemma3_text": ("gemma3", GEMMA),
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs llama.cpp's {program}")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def save_model(model_type, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **SHAPE | MODELS[model_type][1] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    add_noise(model, lambda name: "norm" in name and "gemma" not in model_type)
    model.save_pretrained(folder)
    return folder


def convert(folder, path, add_vocabulary=None, dtype="F32", **writer_options):
    """The model in `folder`, whose safetensors are in float32."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = MODELS[config.model_type][0]
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_config(writer, config)
    (add_vocabulary or add_byte_vocabulary)(writer)
    stacks = {}
    for name, (own, _) in _places(folder, config).items():
        stacks.setdefault(own, []).append(name)
    tensors = load_file(folder / "model.safetensors")
    for own, names in stacks.items():
        values = [_as_stored(name, tensors[name], config) for name in names]
        values = np.stack(values) if "_exps" in own else values[0]
        kind = gguf.GGMLQuantizationType[dtype if values.ndim > 1 and "inp" not in own else "F32"]
        writer.add_tensor(own, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unpacked_model(folder, path):
    """transformers' model of `folder`, with the weights that `gguf` unpacks from the file."""
    config = transformers.AutoConfig.from_pretrained(folder)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    weights = {}
    for name, (own, expert) in _places(folder, config).items():
        values = stored[own] if expert is None else stored[own][expert]
        weights[name] = torch.tensor(_as_stored(name, values, config, back=True))
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


def values_of(stored):
    """As transformers would hold them."""
    data = np.fromfile(stored.path, np.uint8, stored.size, offset=stored.offset)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[stored.dtype]).reshape(stored.shape)
    if stored.interleaved_head:
        heads = values.reshape(-1, stored.interleaved_head, *stored.shape[1:])
        values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(stored.shape)
    return values - (stored.encoding == "plus_one")


def opened(path, **settings):
    return open_model(Settings(model=str(path), **settings), lambda _: None)


def interleaved(values, head_size, back=False):
    halves = (head_size // 2, 2) if back else (2, head_size // 2)
    return values.reshape(-1, *halves, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def add_byte_vocabulary(writer):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    kinds = [2, 3, 3, *[6] * 256, 1]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[PAD{token}]" for token in range(len(tokens), VOCAB)])
    writer.add_token_types(kinds + [5] * (VOCAB - len(kinds)))
    writer.add_token_scores([0.0] * VOCAB)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def byte_level_vocabulary(tokenizer_json, pre, template=None):
    source = json.loads(tokenizer_json)
    added = {token["id"]: token for token in source["added_tokens"]}
    spellings = {id: text for text, id in source["model"]["vocab"].items()}
    spellings |= {id: token["content"] for id, token in added.items()}
    kinds = {id: 3 if token["special"] else 4 for id, token in added.items()}

    def add(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([spellings[id] for id in range(len(spellings))])
        writer.add_token_types([kinds.get(id, 1) for id in range(len(spellings))])
        merges = source["model"]["merges"]
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        if template:
            writer.add_chat_template(template)

    return add


def _places(folder, config):
    """Each saved tensor's name in GGUF, by `gguf`'s own table, and its place in a stack."""
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(
        architectures[MODELS[config.model_type][0]], config.num_hidden_layers
    )
    places = {}
    for name in sorted(load_file(folder / "model.safetensors")):
        before, is_expert, after = name.partition(".experts.")
        expert, _, part = after.partition(".")
        merged = f"{before}.experts.{part}" if is_expert else name
        merged = merged.replace("block_sparse_moe.experts", "feed_forward.experts")
        merged = merged.removeprefix("model.") if "feed_forward.experts" in merged else merged
        own = table.get_name(merged, try_suffixes=(".weight", ".bias"))
        places[name] = (own, int(expert) if is_expert else None)
    return places


def _as_stored(name, values, config, back=False):
    architecture = MODELS[config.model_type][0]
    if architecture in ("llama", "mistral3") and ("q_proj" in name or "k_proj" in name):
        return interleaved(values, config.head_dim, back)
    if architecture == "gemma3" and "norm" in name:
        return values - 1 if back else values + 1
    return values


def _add_config(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts := getattr(config, "num_local_experts", 0):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
    _add_rope(writer, config.rope_parameters.get("full_attention", config.rope_parameters), config)


def _add_rope(writer, rope, config):
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])
    if "llama_4_scaling_beta" in rope:
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if rope["rope_type"] == "llama3":
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = 1 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())

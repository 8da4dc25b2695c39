"""Mistral's own files, from what mistral-common ships and what transformers saves."""

import functools
import json
import re
from pathlib import Path

import mistral_common
import msgspec
import torch
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import load_file, save_file

from tests.checkpoint.gguf_files import interleaved

DATA = Path(mistral_common.__file__).parent / "data"
TEKKEN = DATA / "tekken_240911.json"
TEKKEN_VOCAB = 3000
FP8_SCALE = 2**-8
TEXT_PARAMS = {
    "dim": 256,
    "n_layers": 2,
    "head_dim": 64,
    "hidden_dim": 512,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": 512,
    "max_position_embeddings": 32768,
}
DEVSTRAL_PARAMS = TEXT_PARAMS | {
    "rope_theta": 1e4,
    "yarn": {
        "original_max_position_embeddings": 32,
        "factor": 16,
        "apply_scale": False,
        "beta": 16,
        "alpha": 2,
    },
    "llama_4_scaling": {"original_max_position_embeddings": 32, "beta": 0.1},
}
_NEWER_TOKENS = {11: ["[ARGS]", "[CALL_ID]"], 13: ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]}
_NATIVE_NAMES = {
    "language_model.model.": "",
    "language_model.": "",
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    "block_sparse_moe": "feed_forward",
    "mlp": "feed_forward",
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "vision_tower": "vision_encoder",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
    "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.patch_merger": "patch_merger",
}


@functools.cache
def _small_tekken():
    tekken = msgspec.json.decode(TEKKEN.read_bytes())
    sizes = {"default_vocab_size": TEKKEN_VOCAB, "default_num_special_tokens": 100}
    return tekken | {"config": tekken["config"] | sizes, "vocab": tekken["vocab"][:TEKKEN_VOCAB]}


def write_tekken(folder, version, **image):
    """The commonest tokens of the real vocabulary, as a file of that version."""
    tekken = _small_tekken()
    tekken = tekken | {"config": tekken["config"] | {"version": f"v{version}"}}
    tekken["image"] = tekken["image"] | image
    if version in _NEWER_TOKENS:
        old = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(old + _NEWER_TOKENS[version])
        ]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder / "tekken.json"


def write_native(saved, folder, params, shards=1):
    """The weights that transformers saved. With `quantization`, the text layers' are in fp8."""
    tensors = {}
    for name, values in load_file(saved / "model.safetensors").items():
        for theirs, own in _NATIVE_NAMES.items():
            name = name.replace(theirs, own)
        if re.search(r"\.w[qk]\.", name):
            tower = params.get("vision_encoder") if "vision" in name else None
            head = tower["hidden_size"] // tower["num_attention_heads"] if tower else None
            values = interleaved(values, head or params["head_dim"]).contiguous()
        if "quantization" in params and name.startswith("layers.") and values.ndim == 2:
            tensors[name.replace(".weight", ".qscale_weight")] = torch.tensor(FP8_SCALE).bfloat16()
            tensors[name.replace(".weight", ".qscale_act")] = torch.tensor(0.5).bfloat16()
            values = (values / FP8_SCALE).to(torch.float8_e4m3fn)
        tensors[name] = values
    (folder / "params.json").write_text(json.dumps(params))
    if shards == 1:
        save_file(tensors, folder / "consolidated.safetensors")
        return folder
    files = {
        name: f"consolidated-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder

"""Mistral's own layout: params.json beside consolidated.safetensors."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import read_json, unsupported_in
from inspan.checkpoint.tensors import Tensors
from inspan.checkpoint.weight_files import check_pickled, files_of, read_header, read_tensors
from inspan.core.errors import Cause, InspanError

PARAMS_FILE = "params.json"
CONSOLIDATED_FILE = "consolidated.safetensors"
CONSOLIDATED_INDEX_FILE = "consolidated.safetensors.index.json"
_END_TOKEN = 2
# Each is applied in turn.
_RENAMINGS = (
    (r"\.(q|k|v|kv)_fake_quantizer\.qscale_act$", r".\1_scale"),  # for attention in fp8
    (r"\.qscale_weight$", ".weight_scale_inv"),
    (r"\.qscale_act$", ".activation_scale"),
    (r"^tok_embeddings\.", "model.embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"^(norm|layers)\.", r"model.\1."),
    (r"\.attention\.w([qkvo])\.", r".attention.\1_proj."),
    (r"\.feed_forward\.w1\.", ".feed_forward.gate_proj."),
    (r"\.feed_forward\.w2\.", ".feed_forward.down_proj."),
    (r"\.feed_forward\.w3\.", ".feed_forward.up_proj."),
    (r"^(model\..*)\.attention\.", r"\1.self_attn."),
    (r"^(model\..*)\.feed_forward\.(gate|experts)\.", r"\1.block_sparse_moe.\2."),
    (r"^(model\..*)\.feed_forward\.", r"\1.mlp."),
    (r"^(model\..*)\.attention_norm\.", r"\1.input_layernorm."),
    (r"^(model\..*)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
    (r"^patch_merger\.", "multi_modal_projector.patch_merger."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
)
_TOWER_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    "multimodal": "audio",
    "ragged_attention": "a window on only some layers of this family",
}


class MistralCheckpoint:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._path = path

    def config(self) -> Config:
        params = Config(self._path, read_json(self._path))
        text = _text_config(params)
        shared = {
            "dtype": "bfloat16",
            "eos_token_id": _END_TOKEN,
            "quantization_config": _quantisation(params),
        }
        tower = params.section("vision_encoder")
        # The first Pixtral joins its tower to the text in another way, and is served without it.
        if not tower or tower.get("mm_projector_id", str, "") != "patch_merge":
            return Config(self._path, text | shared)
        return Config(self._path, _with_tower(text, tower) | shared)

    def generation_config(self) -> Config:
        return Config.of_generation(self.folder)

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        if not self._entry.exists():
            raise InspanError(
                Cause.MODEL_NOT_FOUND,
                f"{self.folder} has no {CONSOLIDATED_FILE} or {CONSOLIDATED_INDEX_FILE}.",
                "Download them, or leave out --config-format and --load-format.",
            )
        config = self.config()
        text, tower = config.section("text_config"), config.section("vision_config")
        renamed = {}
        for name, tensor in read_tensors(self._entry, read_header).items():
            for pattern, replacement in _RENAMINGS:
                name = re.sub(pattern, replacement, name)
            is_text = name.startswith(("model.", "lm_head."))
            owner = (text or config) if is_text else tower
            if owner and re.search(r"\.[qk]_proj\.", name) and tensor.shape[:1] > (1,):
                tensor = replace(tensor, interleaved_head=owner.get("head_dim", Size))
            renamed[f"language_model.{name}" if is_text and text else name] = tensor
        return renamed

    def files(self, with_weights: bool = True) -> list[str]:
        weights = [self._entry.name, *files_of(self._entry)] if with_weights else []
        return sorted({self._path.name, *weights})

    @property
    def _entry(self) -> Path:
        index = self.folder / CONSOLIDATED_INDEX_FILE
        return index if index.exists() else self.folder / CONSOLIDATED_FILE


def _text_config(params: Config) -> dict[str, Any]:
    for key, feature in _UNSUPPORTED.items():
        if params.has(key):
            raise unsupported_in(params.path, f"{feature} ({key})")
    if isinstance(window := params.get("sliding_window", Size | list[Any], None), list):
        raise unsupported_in(params.path, "a sliding_window that differs between layers")
    hidden_size, heads = params.get("dim", Size), params.get("n_heads", Size)
    length = params.get("max_position_embeddings", Size, params.get("max_seq_len", Size, 128000))
    text = {
        "model_type": "ministral3" if params.has("llama_4_scaling") else "mistral",
        "vocab_size": params.get("vocab_size", Size),
        "hidden_size": hidden_size,
        "intermediate_size": params.get("hidden_dim", Size),
        "num_hidden_layers": params.get("n_layers", Size),
        "num_attention_heads": heads,
        "num_key_value_heads": params.get("n_kv_heads", Size, heads),
        "head_dim": params.get("head_dim", Size, hidden_size // heads),
        "hidden_act": params.get("activation", str, "silu"),
        "rms_norm_eps": params.get("norm_eps", Positive),
        "max_position_embeddings": length,
        "sliding_window": window,
        "tie_word_embeddings": params.get("tied_embeddings", bool, False),
        "rope_parameters": _rope_parameters(params),
    }
    if experts := params.section("moe"):
        text["model_type"] = "mixtral"
        text |= {key: experts.get(key, Size) for key in ("num_experts", "num_experts_per_tok")}
    return text


def _rope_parameters(params: Config) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": params.get("rope_theta", Positive, 1e6)}
    length_key = "original_max_position_embeddings"
    if yarn := params.section("yarn"):
        rope |= {
            "rope_type": "yarn",
            "factor": yarn.get("factor", Positive),
            length_key: yarn.get(length_key, Size),
            "beta_fast": yarn.get("beta", Positive, None),
            "beta_slow": yarn.get("alpha", Positive, None),
            "attention_factor": None if yarn.get("apply_scale", bool, True) else 1.0,
        }
    if growth := params.section("llama_4_scaling"):
        period = growth.get(length_key, Size)
        if rope.setdefault(length_key, period) != period:
            raise unsupported_in(params.path, "llama_4_scaling and yarn over different lengths")
        rope["llama_4_scaling_beta"] = growth.get("beta", float)
    return rope


def _with_tower(text: dict[str, Any], tower: Config) -> dict[str, Any]:
    sizes = {key: tower.get(key, Size) for key in _TOWER_SIZES}
    return {
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": {
            **sizes,
            "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"],
            "hidden_act": "silu",
            "patch_size": tower.get("patch_size", Size),
            "image_size": tower.get("max_image_size", Size, None) or tower.get("image_size", Size),
            "rope_theta": tower.get("rope_theta", Positive, 10000.0),
        },
        "spatial_merge_size": tower.get("spatial_merge_size", Size),
        "image_token_index": tower.get("image_token_id", Size, 10),
        "multimodal_projector_bias": tower.get("adapter_bias", bool, True),
        "projector_hidden_act": "gelu",
    }


def _quantisation(params: Config) -> dict[str, Any] | None:
    own = params.section("quantization")
    if not own or own.has("quant_method"):  # others write transformers' section, under either name
        key = "quantization" if own else "quantization_config"
        given: dict[str, Any] | None = params.get(key, dict, None)
        return given
    weights = own.get("qformat_weight", str, ""), own.get("qscheme_weight", str, "TENSOR")
    activations = own.get("qscheme_act", str, "TENSOR")
    if weights != ("fp8_e4m3", "TENSOR") or activations not in ("TENSOR", "NO_SCALES"):
        raise unsupported_in(params.path, "a quantization other than fp8_e4m3 per tensor")
    return {
        "quant_method": "fp8",
        "activation_scheme": "static" if activations == "TENSOR" else "dynamic",
        "modules_to_not_convert": ["vision_tower", "multi_modal_projector", "lm_head"],
    }

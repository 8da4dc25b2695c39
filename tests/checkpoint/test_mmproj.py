"""Vision towers beside GGUF models, named by the `gguf` package's own table."""

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file

from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import fetch_copy
from inspan.core.model.vision import CLIP_BOUNDS
from inspan.core.settings import Settings
from inspan.families import FAMILIES, read_spec
from inspan.front.model.served_model import open_model
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.checkpoint.gguf_files import byte_level_vocabulary, finish, interleaved
from tests.checkpoint.gguf_noise import HYBRID
from tests.checkpoint.mock_hub import REPO, mock_hub
from tests.vision_models import TEXT, VisionModel

KINDS = {
    "gemma3": ("gemma3", "gemma3"),
    "gemma4": ("gemma4", "gemma4v"),
    "qwen3_vl": ("qwen3vl", "qwen3vl_merger"),
    "idefics3": ("llama", "idefics3"),
    "mistral3": ("llama", "pixtral"),
    "qwen3_5": ("qwen35", "qwen3vl_merger"),
}
# The converter names these itself.
QWEN = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
QWEN |= {
    f"deepstack_merger_list.{index}.{part}": f"v.deepstack.{layer}.{part.removeprefix('linear_')}"
    for index, layer in enumerate([0, 1, 3])
    for part in ("norm", "linear_fc1", "linear_fc2")
}
GEMMA4_MARKS = {
    "<start_of_image>": "<|image>",
    "<end_of_image>": "<image|>",
    "<image_soft_token>": "<|image|>",
}


def write_text_model(model, path, name="Tiny VL"):
    """Enough of one for the front."""
    architecture = KINDS[model.family][0]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    values = {"rope.dimension_sections": [12, 10, 10, 0], "attention.key_length_swa": 64}
    values = HYBRID if architecture == "qwen35" else values
    values = values | {"block_count": 4, "nextn_predict_layers": 0, "context_length": 512}
    values |= {"embedding_length": 128, "feed_forward_length": 32, "attention.head_count": 2}
    for key, value in (values | {"attention.sliding_window": 8}).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    vocabulary = model.tokenizer.backend_tokenizer.to_str()
    if architecture == "gemma4":
        writer.add_head_count_kv(2)
        writer.add_embedding_length_per_layer_input(0)
        for ours, googles in GEMMA4_MARKS.items():
            vocabulary = vocabulary.replace(ours, googles)
    byte_level_vocabulary(vocabulary, "gpt-2")(writer)
    writer.add_tensor("token_embd.weight", np.ones((TEXT["vocab_size"], 128), np.float32))
    for layer in range(4):
        writer.add_tensor(f"blk.{layer}.attn_norm.weight", np.ones(128, np.float32))
    finish(writer)
    return path


def write_tower(model, path, swapped=False):
    spec = read_spec(open_checkpoint(model.folder).config()).vision
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_name("tiny-vl")
    if model.family == "gemma4":
        writer.add_clip_vision_projector_type("gemma4v")
        writer.add_tensor("a.blk.0.ln1.weight", np.ones(8, np.float32))
    else:
        writer.add_clip_projector_type(KINDS[model.family][1])
    writer.add_vision_is_deepstack_layers([n in spec.deepstack for n in range(spec.layers)])
    writer.add_vision_projection_dim(128)
    writer.add_vision_image_size(getattr(model.config.vision_config, "image_size", spec.side * 4))
    writer.add_vision_patch_size(spec.patch_size)
    writer.add_vision_embedding_length(spec.hidden_size)
    writer.add_vision_feed_forward_length(spec.width)
    writer.add_vision_block_count(spec.layers)
    writer.add_vision_head_count(spec.heads)
    writer.add_vision_attention_layernorm_eps(spec.norm_eps)
    writer.add_vision_projector_scale_factor(spec.merge)
    writer.add_vision_use_silu(spec.activation == "silu")
    writer.add_vision_image_mean([0.25] * 3)
    writer.add_vision_image_std([0.5] * 3)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    for name, values in load_file(model.folder / "model.safetensors").items():
        if any(word in name for word in ("language_model", "head.", "text_model")):
            continue
        name = name.replace("_weight", ".weight")
        name = name.replace("model.visual.", "visual.")
        if model.family == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        if model.family == "gemma4":
            writer.add_tensor(*as_gemma4s_converter(name, values, table))
            continue
        module, _, kind = name.rpartition(".")
        own = QWEN.get(module.removeprefix("visual.")) or table.get_name(module)
        if swapped:
            own = own.replace("_up", "_was").replace("_down", "_up").replace("_was", "_down")
        if model.family == "mistral3" and own.endswith(("attn_q", "attn_k")):
            values = interleaved(values, spec.hidden_size // spec.heads)
        if values.ndim == 5:
            writer.add_tensor(f"{own}.weight", values[:, :, 0].copy())
            writer.add_tensor(f"{own}.weight.1", values[:, :, 1].copy())
        else:
            writer.add_tensor(f"{own}.{kind}", values + ("soft_emb" in name))
    finish(writer)
    return path


def as_gemma4s_converter(name, values, table):
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear", "")
    if "input_proj" in name:
        values = values.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2).copy()
    endings = [".weight", *(f".{bound}" for bound in CLIP_BOUNDS)]
    return table.get_name(name + ".weight" * name.endswith("_table"), endings), np.atleast_1d(
        values
    )


def start(model, **settings):
    notes = []
    return open_model(Settings(model=str(model), **settings), notes.append), notes


@pytest.mark.parametrize("family", KINDS)
def test_a_tower_is_the_one_that_it_was_made_from(family, tmp_path):
    model = VisionModel(family, tmp_path)
    model.save_weights()
    write_tower(model, tmp_path / "mmproj-F32.gguf", swapped=family == "idefics3")
    (ours, notes), (theirs, _) = (
        start(write_text_model(model, tmp_path / "m.gguf")),
        start(tmp_path),
    )
    assert notes == []
    assert replace(ours.spec.vision, most_tokens=0) == replace(theirs.spec.vision, most_tokens=0)
    assert ours.images._mean == pytest.approx([0 if family == "gemma4" else 63.75] * 3)

    stored = FAMILIES[family].arrange(open_checkpoint(tmp_path).tensors())
    names = {name: name.rpartition(".")[0] for name in stored if name.startswith("vision.")}
    sources = [CheckpointWeights.of_model(one.folder, one.spec) for one in (ours, theirs)]
    for source in sources:
        source._names = names
    for name in filter(lambda name: ".head." not in name, names):
        rows, *rest = stored[name].shape
        columns, kind = [int(np.prod(rest))] * bool(rest), name.rpartition(".")[2]
        loaded = (
            Weights(source, torch.float32, torch.device("cpu")).stacked(
                {name: rows}, *columns, kind=kind
            )
            for source in sources
        )
        torch.testing.assert_close(*loaded, msg=name)


@pytest.fixture
def pair(tmp_path):
    model = VisionModel("idefics3", tmp_path / "saved")
    model.save_weights()
    return model, write_tower(model, tmp_path / "mmproj-F16.gguf")


def test_another_models_tower_is_never_used(pair, tmp_path):
    served, (note,) = start(write_text_model(pair[0], tmp_path / "other.gguf", "Tiny VL 2"))
    assert served.images is None and "mmproj-F16.gguf" in note
    pair[1].write_bytes(b"GGUF")
    served, (note,) = start(write_text_model(pair[0], tmp_path / "m.gguf"))
    assert served.images is None and "damaged" in note


def test_from_the_hub_one_tower_comes_unless_images_are_off(pair, tmp_path):
    files = dict.fromkeys(["mmproj-F32.gguf", "mmproj-F16.gguf"], pair[1].read_bytes())
    files["m-Q8_0.gguf"] = write_text_model(pair[0], tmp_path / "m.gguf").read_bytes()
    with mock_hub(files, tmp_path / "cache") as hub:
        assert start(REPO, language_model_only=True)[0].images is None
        assert hub.sent == ["m-Q8_0.gguf"]
        served, _ = start(f"{REPO}:Q8_0")
        assert served.images and hub.sent[1:] == ["mmproj-F16.gguf"]
        elsewhere = Settings(model=REPO, download_dir=str(tmp_path / "far"))
        assert open_checkpoint(fetch_copy(elsewhere, served.folder)).files() == hub.sent[:2]

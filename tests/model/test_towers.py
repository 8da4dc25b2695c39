"""Each tower's features against transformers', in one process."""

import functools
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.quantisation import read_scheme
from inspan.core.errors import InspanError
from inspan.families import read_spec
from inspan.model.vision import attention, encoder, load_tower
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.dummy import RandomWeights
from tests.kernels.support import runs_kernel
from tests.parity.support import DEVICE, needs_gpu
from tests.vision_models import QWEN_TEXT, TEXT, TOWERS, VisionModel, noise

PICTURE = noise(90, 41)
OF_TEXT = ("input_ids", "token_type_ids", "mm_token_type_ids")
SHARES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}  # of the largest feature
# The published towers, each as sparse as its config.json may be, on a small text model.
PUBLISHED = {
    "gemma3": {
        "vision_config": {
            "hidden_size": 1152,
            "image_size": 896,
            "intermediate_size": 4304,
            "num_attention_heads": 16,
            "num_hidden_layers": 27,
            "patch_size": 14,
        }
    },
    "idefics3": {
        "vision_config": {
            "hidden_size": 768,
            "image_size": 512,
            "num_attention_heads": 12,
            "patch_size": 16,
        },
        "scale_factor": 4,
    },
    "mistral3": {"vision_config": {"image_size": 1540, "patch_size": 14}},
    "qwen3_5": {"vision_config": {}, "text_config": QWEN_TEXT},
}


def published(family, **changes):
    values = {"model_type": family, "text_config": TEXT} | PUBLISHED[family] | changes
    return read_spec(Config(Path("config.json"), values))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    @torch.inference_mode()
    def with_features(family):
        model = VisionModel(family, tmp_path_factory.mktemp(family))
        inputs = model.inputs(model.mark, [PICTURE])
        of_image = {key: value for key, value in inputs.items() if key not in OF_TEXT}
        features = model.save_weights().model.get_image_features(**of_image).pooler_output
        return model, torch.cat(list(features)).flatten(0, -2)

    return with_features


def features_of(model, stored=torch.float32, dtype=torch.float32, folder=None, scheme=None):
    spec = replace(read_spec(Config.of_model(model.folder)), quantisation=scheme)
    source = CheckpointWeights.of_model(folder or model.folder, spec)
    tower = load_tower(spec, Weights(source, stored, torch.device(DEVICE)), dtype)
    return torch.cat([tower(tile) for tile in model.our_processor().prepare(PICTURE).tiles]).cpu()


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= SHARES[actual.dtype] * expected.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*TOWERS, "gemma4"])
@pytest.mark.parametrize(
    "stored, dtype",
    [(torch.bfloat16, torch.float32), (torch.bfloat16,) * 2, (torch.float16,) * 2],
    ids=str,
)
def test_features(saved, family, stored, dtype):
    model, expected = saved(family)
    features = features_of(model, stored, dtype)
    assert features.dtype == dtype
    assert_near(features, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", TOWERS)
def test_in_chunks_and_without_fused_attention(saved, family, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK", 50)
    monkeypatch.setattr(attention, "MOST_SCORES", 3000)
    monkeypatch.setattr(attention, "_is_fused", lambda *_: False)
    model, expected = saved(family)
    assert_near(features_of(model), expected)


@runs_kernel
def test_with_the_attention_of_rdna_cards(saved, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK", 128)
    monkeypatch.setattr(attention, "_uses_own_kernel", lambda _: True)
    monkeypatch.delattr(attention, "scaled_dot_product_attention")
    model, expected = saved("qwen3_5")
    assert_near(features_of(model), expected)


@pytest.mark.parametrize("prefix", ["vision_tower.", "vision_tower.vision_model."])
def test_both_spellings_of_gemmas_tower(saved, prefix, tmp_path):
    model, expected = saved("gemma3")
    tensors = safetensors.torch.load_file(model.folder / "model.safetensors")
    renamed = {
        name.replace("vision_model.", "").replace("vision_tower.", prefix): tensor
        for name, tensor in tensors.items()
    }
    safetensors.torch.save_file(renamed, tmp_path / "model.safetensors")
    assert_near(features_of(model, folder=tmp_path), expected)


def test_a_tower_stored_in_fp8(saved, tmp_path):
    model, _ = saved("mistral3")
    plain = safetensors.torch.load_file(model.folder / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if "vision_tower" in name and "_proj" in name]:
        scale = plain[name].abs().max() / 448
        packed[name] = (plain[name] / scale).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"], plain[name] = scale, packed[name].float() * scale
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": None}
    fp8 = read_scheme(Config(tmp_path, {"quantization_config": method}), None, False)
    features = []
    for tensors, scheme in [(packed, fp8), (plain, None)]:
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        features.append(features_of(model, folder=tmp_path, scheme=scheme))
    assert_near(*features)


@pytest.mark.parametrize(
    "family, token_size, most_tokens",
    [("gemma3", 56, 256), ("idefics3", 64, 64), ("mistral3", 28, 3025), ("qwen3_5", 32, 16384)],
)
def test_published_shapes(family, token_size, most_tokens):
    vision = published(family).vision
    assert (vision.token_size, vision.most_tokens) == (token_size, most_tokens)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("gemma3", {"mm_tokens_per_image": 100}),
        ("idefics3", {"scale_factor": 3}),
        ("mistral3", {"vision_feature_layer": -2}),
        ("mistral3", {"projector_hidden_act": "mish"}),
        ("qwen3_5", {"vision_config": {"deepstack_visual_indexes": [8]}}),
    ],
)
def test_a_tower_that_would_run_wrongly_is_refused(family, changes):
    with pytest.raises(InspanError, match=r"(?s)model-unsupported.*--language-model-only"):
        published(family, **changes)


def dummy_tower(spec, dtype, **options):
    weights = Weights(RandomWeights(Path(), spec, 0), dtype, torch.device(DEVICE))
    return load_tower(spec, weights, dtype, **options)


@pytest.mark.parametrize("family", [*TOWERS, "gemma4"])
def test_dummy_weights_on_borrowed_cores(saved, family):
    spec = read_spec(Config.of_model(saved(family)[0].folder))
    before, seen = torch.get_num_threads(), set()
    tower = dummy_tower(
        spec,
        torch.float32,
        threads=before + 1,
        after_layer=lambda: seen.add(torch.get_num_threads()),
    )
    assert 0 < tower(tower.blank_image()).std() < 100
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", TOWERS)
def test_the_largest_image_fits_and_never_waits(family, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(attention, "_is_fused", lambda *_: False)
    spec = published(family)
    spec = replace(spec, hidden_size=4096, vision=replace(spec.vision, layers=2))
    tower, side = dummy_tower(spec, torch.bfloat16), int(spec.vision.most_tokens**0.5)
    tower(tower.blank_image())
    pixels = os.urandom(3 * (side * spec.vision.token_size) ** 2)
    image = replace(tower.blank_image(), rows=side, columns=side, pixels=pixels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        features = tower(image)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= tower.working_bytes(side**2)
    assert features.isfinite().all()

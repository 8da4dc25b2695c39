"""Mistral's own layout, against the same models as transformers saves them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.quantisation import read_scheme
from inspan.cli.doctor.model import check_model
from inspan.core.errors import InspanError
from inspan.diagnosis.checks.notes import Notes
from inspan.families import read_spec
from tests.checkpoint.gguf_files import opened, save_model, values_of
from tests.checkpoint.mistral_files import DEVSTRAL_PARAMS, TEXT_PARAMS, write_native, write_tekken
from tests.scripted_model import write_tokenizer

PARAMS = {
    "mistral": TEXT_PARAMS | {"head_dim": 128, "rope_theta": 1e4},
    "mixtral": TEXT_PARAMS | {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    "ministral3": DEVSTRAL_PARAMS,
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Both layouts in one folder, as on the hub."""
    folder = save_model("mistral", tmp_path_factory.mktemp("published"))
    write_tekken(write_native(folder, folder, PARAMS["mistral"]), 7)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def both(published, tmp_path):
    return shutil.copytree(published, tmp_path / "model")


@pytest.mark.parametrize("model_type", PARAMS)
def test_the_files_are_the_model_that_transformers_saves(model_type, tmp_path):
    write_native(save_model(model_type, tmp_path), tmp_path, PARAMS[model_type], shards=2)
    native = open_checkpoint(tmp_path / "params.json")
    expected = open_checkpoint(tmp_path).config().changed(dtype="bfloat16")
    assert read_spec(native.config()) == read_spec(expected)
    originals, tensors = load_file(tmp_path / "model.safetensors"), native.tensors()
    assert tensors.keys() == originals.keys()
    for name, stored in tensors.items():
        assert np.array_equal(values_of(stored), originals[name]), name


@pytest.mark.parametrize(
    "removed, settings, model, tokenizer",
    [
        ([], {}, "model", "tekken.json"),
        (["params.json"], {}, "model", "model"),
        (["config.json"], {}, "params.json", "tekken.json"),
        (["model.safetensors"], {}, "params.json", "tekken.json"),
        (["params.json", "tokenizer.json"], {}, "model", "tekken.json"),
        (["params.json"], {"tokenizer_mode": "mistral"}, "model", "tekken.json"),
        ([], {"config_format": "mistral"}, "params.json", "tekken.json"),
        ([], {"load_format": "mistral", "tokenizer_mode": "hf"}, "params.json", "model"),
    ],
)
def test_which_files_are_used(both, removed, settings, model, tokenizer):
    for name in removed:
        (both / name).unlink()
    served = opened(both, **settings)
    assert (served.folder.name, served.tokenizer.path.name) == (model, tokenizer)
    assert 2 in served.defaults.eos_tokens


def test_a_tokenizer_named_by_its_file_is_the_one_used(both):
    assert opened(both, tokenizer=str(both / "tokenizer.json")).tokenizer.path.name == "model"


def test_a_later_tekken_takes_the_template_beside_it(both):
    tekken = both / "tekken.json"
    tekken.write_text(tekken.read_text().replace('"v7"', '"v99"'))
    (both / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    assert opened(both).render_chat([{"role": "user", "content": "Hi"}], True, {}) == "<s>[INST]Hi"


@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
def test_the_caches_scales_and_a_scheme_that_others_added(tmp_path, key):
    scheme = {"quant_method": "awq", "group_size": 64}
    (tmp_path / "params.json").write_text(json.dumps(TEXT_PARAMS | {key: scheme}))
    scale = {"layers.0.attention.k_fake_quantizer.qscale_act": np.ones((), np.float32)}
    save_file(scale, tmp_path / "consolidated.safetensors")
    native = open_checkpoint(tmp_path / "params.json")
    assert read_scheme(native.config()).rules[0].group == 64
    assert list(native.tensors()) == ["model.layers.0.self_attn.k_scale"]


@pytest.mark.parametrize(
    "removed, settings, words",
    [
        ("params.json", {"config_format": "mistral"}, "params.json cannot be read"),
        ("consolidated.safetensors", {"load_format": "mistral"}, "no consolidated.safetensors"),
        ("tekken.json", {"tokenizer_mode": "mistral"}, "has no tekken.json"),
        ("tekken.json", {"config_format": "hf", "load_format": "mistral"}, "two layouts"),
        ("tekken.json", {"load_format": "pt"}, "is read from model.safetensors"),
        ("tekken.json", {"load_format": "gguf"}, "has no GGUF model"),
    ],
)
def test_a_flag_that_the_files_cannot_honour(both, removed, settings, words):
    (both / removed).unlink()
    with pytest.raises(InspanError, match=words):
        opened(both, **settings)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"kv_lora_rank": 512}, "model-unsupported.*latent attention"),
        ({"sliding_window": [None, 32768]}, "model-unsupported.*sliding_window"),
        ({"quantization": {"qformat_weight": "int4"}}, "model-unsupported.*quantization"),
        ({"dim": None}, "model-damaged.*params.json has no 'dim'"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, change, words):
    (tmp_path / "params.json").write_text(json.dumps(TEXT_PARAMS | change))
    with pytest.raises(InspanError, match=words):
        opened(tmp_path)


def test_doctor_weighs_the_files_that_would_be_read(both):
    (both / "config.json").unlink()
    notes = Notes()
    assert (
        check_model(str(both), notes).weights == (both / "consolidated.safetensors").stat().st_size
    )
    assert not notes.findings

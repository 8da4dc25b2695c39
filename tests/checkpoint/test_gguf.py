"""Files from the `gguf` package's writer, against the checkpoints that they were made from."""

import functools
import json
import struct

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file

from inspan.checkpoint.ggml import BLOCKS, TYPE_NAMES
from inspan.checkpoint.gguf.sets import pick
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import locate_checkpoint
from inspan.core.errors import InspanError
from inspan.core.model.speculation import Mtp
from inspan.core.settings import Settings, SpeculativeConfig
from inspan.families import read_spec
from inspan.model.rotary import rotary_table
from inspan.worker.loading.files import CPU, Files
from tests.checkpoint import gguf_files
from tests.checkpoint.gguf_files import (
    LLAMA3,
    MODELS,
    add_byte_vocabulary,
    convert,
    needs,
    opened,
    values_of,
)
from tests.checkpoint.gguf_noise import write_noise
from tests.checkpoint.mock_hub import REPO, mock_hub

SMALL = {"hidden_size": 64, "intermediate_size": 32}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda model_type: gguf_files.save_model(model_type, tmp_path_factory.mktemp("m"), **SMALL)
    )


@pytest.fixture
def write(saved, tmp_path):
    """A small Llama, after `change` has had its turn with the writer."""

    def write(change=lambda writer: None, name="model.gguf", **options):
        def add(writer):
            add_byte_vocabulary(writer)
            change(writer)

        return convert(saved("llama"), tmp_path / name, add, **options)

    return write


def test_the_types_are_those_of_the_gguf_package():
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.items() >= {
        (number, name) for number, name in TYPE_NAMES.items() if number < 40
    }
    for name, block in BLOCKS.items():
        assert block == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("model_type", MODELS)
def test_a_file_is_the_model_that_it_was_made_from(model_type, saved, tmp_path):
    folder = saved(model_type)
    checkpoint = open_checkpoint(convert(folder, tmp_path / "model.gguf"))
    spec, expected = read_spec(checkpoint.config()), read_spec(open_checkpoint(folder).config())
    assert replace(spec, family="") == replace(expected, family="")
    originals, tensors = load_file(folder / "model.safetensors"), checkpoint.tensors()
    assert tensors.keys() == originals.keys()
    for name, stored in tensors.items():
        np.testing.assert_allclose(values_of(stored), originals[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("architecture", ["qwen35moe", "gpt-oss", "minimax-m2"])
def test_fused_tensors_come_apart(architecture, tmp_path):
    plain, fused = (
        open_checkpoint(write_noise(architecture, tmp_path / f"{fused}.gguf", fused))
        for fused in (False, True)
    )
    assert read_spec(plain.config()) == read_spec(fused.config())
    tensors, files = fused.tensors(), Files()
    assert tensors.keys() == plain.tensors().keys()
    for name, stored in plain.tensors().items():
        assert torch.equal(files.read(stored, CPU), files.read(tensors[name], CPU)), name


def test_nemotron_gets_the_order_of_rows_that_its_adapters_have(tmp_path):
    """It has no rope, so no result of the model alone shows that the converter interleaves them."""
    path = write_noise("nemotron_h_moe", tmp_path / "m.gguf")
    checkpoint, stored = open_checkpoint(path), {t.name: t for t in gguf.GGUFReader(path).tensors}
    head_size = read_spec(checkpoint.config()).layers[1].mixer.head_size
    for part in "qk":
        own = values_of(checkpoint.tensors()[f"model.layers.1.mixer.{part}_proj.weight"])
        converted = gguf_files.interleaved(own, head_size)
        np.testing.assert_array_equal(converted, stored[f"blk.1.attn_{part}.weight"].data)


def test_one_expert_of_a_quantised_stack(tmp_path):
    folder = gguf_files.save_model("mixtral", tmp_path, **SMALL)
    tensors = open_checkpoint(convert(folder, tmp_path / "m.gguf", dtype="Q8_0")).tensors()
    name = "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    stored, original = tensors[name], load_file(folder / "model.safetensors")[name]
    assert (stored.dtype, stored.shape, stored.steps) == ("Q8_0", (32, 64), (68, 34))
    np.testing.assert_allclose(values_of(stored), original, atol=5e-3)


def test_rope_divisors_with_another_ramp_give_the_same_angles(tmp_path):
    rope = LLAMA3 | {
        "factor": 32.0,
        "high_freq_factor": 9.0,
        "original_max_position_embeddings": 64,
    }
    folder = gguf_files.save_model("llama", tmp_path, rope_parameters=rope, **SMALL)
    ours, theirs = (
        rotary_table(opened(path).spec.layers[0].mixer.rope, 64, 200, torch.device("cpu"))
        for path in (convert(folder, tmp_path / "m.gguf"), folder)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_yarn_has_the_amplitude_that_llama_cpp_gives_it(tmp_path):
    """With the settings of DeepSeek-R1-0528-Qwen3-8B."""

    def change(writer):
        add_byte_vocabulary(writer)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(32768)
        writer.add_rope_scaling_yarn_attn_factor(0.8782488562869419)

    folder = gguf_files.save_model("qwen3", tmp_path, **SMALL)
    rope = opened(convert(folder, tmp_path / "m.gguf", change)).spec.layers[0].mixer.rope
    assert rope.amplitude == pytest.approx(1.138629)


def test_defaults_and_end_tokens_come_from_the_file_alone(write, tmp_path):
    def change(writer):
        writer.add_sampling_temp(0.6)
        writer.add_eot_token_id(7)
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[9] = "<end_of_turn>"

    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 5, "top_k": 3}')
    defaults = opened(write(change)).defaults
    assert (defaults.temperature, defaults.top_k, defaults.eos_tokens) == (0.6, 0, {2, 7, 9})


def test_another_config_can_be_given(write, saved, tmp_path):
    text = (saved("llama") / "config.json").read_text().replace("32768", "65536")
    (tmp_path / "config.json").write_text(f'{{"model_type": "mistral3", "text_config": {text}}}')
    assert opened(write(), hf_config_path=str(tmp_path)).spec.max_length == 65536


def test_a_config_whose_text_part_is_no_family_can_be_given(tmp_path):
    path = write_noise("qwen3vlmoe", tmp_path / "m.gguf")
    text = open_checkpoint(path).config().as_dict()
    text |= {"model_type": "qwen3_vl_moe_text", "max_position_embeddings": 999}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert opened(path, hf_config_path=str(tmp_path)).spec.max_length == 999


def test_the_file_keeps_its_vocabulary_and_type_under_another_config(write, saved, tmp_path):
    given = json.loads((saved("llama") / "config.json").read_text())
    given |= {"vocab_size": given["vocab_size"] + 64, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(given))
    own, spec = opened(write()).spec, opened(write(), hf_config_path=str(tmp_path)).spec
    assert (spec.vocab_size, spec.dtype) == (own.vocab_size, own.dtype)


@pytest.mark.parametrize(
    "by_llama_cpp", [False, pytest.param(True, marks=needs("llama-gguf-split"))]
)
def test_a_split_set_is_found_from_any_part_or_its_folder(by_llama_cpp, write, tmp_path):
    whole = write()
    (tmp_path / "set").mkdir()
    if by_llama_cpp:
        gguf_files.run("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "set/m-Q8_0")
    else:
        write(name="set/m-Q8_0.gguf", split_max_tensors=8)
    first, second, _ = sorted((tmp_path / "set").iterdir())
    for name in (first, second, first.parent, f"{tmp_path}:q8_0"):
        assert locate_checkpoint(Settings(model=str(name))) == first
    tensors = open_checkpoint(first).tensors()
    for name, stored in open_checkpoint(whole).tensors().items():
        assert np.array_equal(values_of(tensors[name]), values_of(stored))
    second.unlink()
    with pytest.raises(InspanError, match=r"model-not-found.*00002-of-00003"):
        opened(first)
    with pytest.raises(InspanError, match="one of 3 parts"):
        opened(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_is_known_by_its_content_or_in_any_letter_case(write):
    assert opened(write(name="sha256-0f3a")).spec == opened(write(name="MODEL.GGUF")).spec


def add_raw(name, dtype, shape):
    kind = gguf.GGMLQuantizationType[dtype]
    return lambda writer: writer.add_tensor(name, np.zeros(shape, np.uint8), raw_dtype=kind)


@pytest.mark.parametrize(
    "change, words",
    [
        (add_raw("blk.0.x.weight", "TQ2_0", (1, 66)), "dtype-unsupported.*blk.0.x.weight.*TQ2_0"),
        (add_raw("blk.0.ssm_a", "F32", (1, 4)), "model-unsupported.*blk.0.ssm_a"),
        (lambda w: w.add_string("general.architecture", "phi3"), "model-unsupported.*'phi3'"),
        (lambda w: w.add_string("general.architecture", "clip"), "vision tower"),
        (lambda w: w.add_string("general.architecture", "gemma4-assistant"), "is a drafter"),
        (add_raw("blk.0.ffn_up.scale", "F32", (1, 4)), "model-unsupported.*ffn_up.scale"),
        (lambda w: w.add_head_count_kv([2, 1]), "num_key_value_heads"),
        (lambda w: w.add_rope_dimension_count(32), "rope on a part"),
        (lambda w: w.add_causal_attention(False), "is_causal"),
        (lambda w: w.add_uint32("prism.hadamard.version", 1), "Hadamard"),
        (lambda w: w.add_block_count(2**31 - 1), "has no tensor blk.2.attn_norm.weight"),
        (lambda w: w.add_tokenizer_model("t5"), "'t5'(.|\n)*--tokenizer"),
        (lambda w: w.add_chat_template("{% if"), "broken chat template(.|\n)*--chat-template"),
    ],
)
def test_what_would_run_wrongly_is_refused(write, change, words):
    with pytest.raises(InspanError, match=words):
        opened(write(change))


def with_type(data, number):
    at = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda data: data[:-100], "is cut short: it has"),
        (lambda data: data[:3000], "is cut short"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "claims"),
        (lambda data: with_type(data, 77), "blk.1.ffn_up.weight.*type number 77"),
        (lambda data: with_type(data, 12), "blk.1.ffn_up.weight.*which Q4_K cannot have"),
        (lambda data: with_type(data, 2), r"gap .* between 'blk.1.ffn_up.weight' \(Q4_0\)"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "blk.0.ffn_up.* twice"),
    ],
)
def test_a_damaged_file_is_refused(write, damage, words):
    path = write()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InspanError, match=words):
        opened(path)


@pytest.mark.parametrize(
    "settings",
    [{"load_format": "safetensors"}, {"config_format": "mistral"}, {"tokenizer_mode": "mistral"}],
)
def test_a_flag_for_another_layout_is_refused(write, settings):
    with pytest.raises(InspanError, match="bad-setting"):
        opened(write(), **settings)


def test_a_file_with_only_an_mtp_head_is_no_model(tmp_path):
    assert pick(["mtp-Qwen-Q8_0.gguf", "Qwen-Q8_0.gguf"], "Q8_0", "repo") == "Qwen-Q8_0.gguf"
    with pytest.raises(InspanError, match=r"only an MTP head(.|\n)*beside"):
        opened(write_noise("deepseek2", tmp_path / "mtp-m.gguf", only_head=True))


def test_an_mtp_head_is_read_beside_its_own_model_alone(tmp_path):
    path = write_noise("deepseek2", tmp_path / "m.gguf")
    alone = open_checkpoint(path).tensors()
    (tmp_path / "mtp-0.gguf").write_bytes(b"GGUF")
    write_noise("deepseek2", tmp_path / "mtp-a.gguf", only_head=True, name="Other")
    assert opened(path).speculation.drafter is None
    head = write_noise("deepseek2", tmp_path / "mtp-b.gguf", only_head=True)
    served, tensors = opened(path), open_checkpoint(path).tensors()
    assert served.speculation.drafter == Mtp() and len(served.spec.layers) == 2
    assert tensors.items() > alone.items() and tensors["mtp.layers.0.enorm.weight"].path == head
    assert open_checkpoint(path).files() == ["m.gguf", "mtp-b.gguf"]


def test_from_the_hub_one_mtp_head_comes_unless_nothing_drafts(tmp_path):
    head = write_noise("deepseek2", tmp_path / "head", only_head=True).read_bytes()
    files = dict.fromkeys(["mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf"], head)
    files["m-F32.gguf"] = write_noise("deepseek2", tmp_path / "model").read_bytes()
    with mock_hub(files, tmp_path / "cache") as hub:
        opened(REPO, speculation=False)
        assert hub.sent == ["m-F32.gguf"]
        asked = {"speculative_config": SpeculativeConfig(method="mtp")}
        assert (
            opened(REPO, **asked, download_dir=str(tmp_path / "new")).speculation.drafter == Mtp()
        )
        assert hub.sent[1:] == ["m-F32.gguf", "mtp-m-Q8_0.gguf"]

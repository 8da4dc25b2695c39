"""What cannot be loaded is named, from the config and the tensors' headers alone."""

from pathlib import Path

import pytest
import torch

from inspan.checkpoint.config import Config
from inspan.checkpoint.quantisation import check_matrices, read_scheme
from inspan.core.errors import InspanError
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.loading.support import noise, saved, scheme_of, weights_of
from tests.loading.writers import (
    FORMATS,
    QUARK_FP8,
    compressed_config,
    modelopt_mixed,
    quark_config,
)


def changed(name, **changes):
    return FORMATS[name][0] | changes


@pytest.mark.parametrize(
    "config, words",
    [
        ({"quant_method": "bitsandbytes"}, "scheme 'bitsandbytes'"),
        ({"load_in_4bit": True}, "without a quant_method"),
        (changed("GPTQ", bits=3), "GPTQ with 3 bits"),
        (changed("GPTQ", group_size=16), "groups of 16"),
        (changed("GPTQ", checkpoint_format="marlin"), "'marlin' layout"),
        (changed("GPTQ", dynamic={"+:.*down": {"bits": 2}}), "GPTQ with 2 bits"),
        (changed("GPTQ", dynamic={"-:(": {}}), "bad pattern"),
        (changed("GPTQ", bits="four"), "bad 'bits'"),
        (changed("AWQ", version="GEMV"), "'gemv' layout"),
        (changed("fp8 block", fmt="e5m2"), "kind 'e5m2'"),
        (changed("fp8 block", weight_block_size=[128]), "bad 'weight_block_size'"),
        (changed("W4A16", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed("W4A16", transform_config={"config_groups": {}}), "transform_config"),
        (compressed_config("int-quantized", {"num_bits": 4}), "4-bit int .* 'int-quantized'"),
        (compressed_config("int-quantized", {"symmetric": False}), "asymmetric int8"),
        (changed("ModelOpt NVFP4", group_size=32), "NVFP4 in groups of 32"),
        (changed("ModelOpt NVFP4", quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (changed("ModelOpt NVFP4", quant_algo="MIXED_PRECISION"), "no 'quantized_layers'"),
        (changed("Quark MXFP4", algo_config=[{"name": "rotation"}]), "algorithm 'rotation'"),
        (changed("Quark fp8", export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark_config({"dtype": "uint4", "qscheme": "per_group"}), "uint4 weights"),
        (quark_config([QUARK_FP8, QUARK_FP8]), "several stages"),
        (changed("AutoRound", packing_format="auto_round:mlx"), "'auto_round:mlx' packing"),
        (changed("AutoRound", extra_config={"a": {"bits": 2}}), "AutoRound with 2 bits"),
        (changed("AutoRound", rotation_config={"block_size": 32}), "rotation_config"),
    ],
)
def test_schemes(config, words):
    with pytest.raises(InspanError, match=words):
        scheme_of(config)


def test_the_older_key_of_compressed_tensors():
    older = Config(Path("config.json"), {"compression_config": FORMATS["W4A16"][0]})
    assert read_scheme(older) == scheme_of(FORMATS["W4A16"][0])


def test_the_flag_must_agree_with_the_checkpoint():
    assert scheme_of(FORMATS["AWQ"][0], "awq").method == "awq"
    assert not scheme_of(FORMATS["compressed fp8 block"][0], "fp8").while_loading
    assert scheme_of(FORMATS["ModelOpt NVFP4"][0], "modelopt").method == "modelopt"
    with pytest.raises(InspanError, match=r"bad-setting.*is fp8.*quantised with gptq"):
        scheme_of(FORMATS["GPTQ"][0], "fp8")
    with pytest.raises(InspanError, match=r"bad-setting.*is awq.*not quantised"):
        scheme_of(None, "awq")


@pytest.mark.parametrize(
    "name, key, change, words",
    [
        ("AWQ", "scales", lambda t: t[:1], r"a.scales as F16 \[1, 32\].*\[4, 32\]"),
        ("AWQ", "qzeros", torch.Tensor.long, "a.qzeros as I64"),
        ("AWQ", "qweight", torch.Tensor.short, "a.qweight .* has the type I16"),
        ("GPTQ act-order", "g_idx", None, "no tensor a.g_idx"),
        ("W4A16 zeros", "weight_zero_point", None, "no tensor a.weight_zero_point"),
        ("W4A16", "weight_packed", torch.flatten, r"a.weight_packed .* shape \[1024\]"),
        ("fp8 block", "weight_scale_inv", torch.t, r"a.weight_scale_inv as F32 \[2, 1\]"),
        ("fp8 tensor", "input_scale", None, "no tensor a.input_scale"),
        ("fp8 tensor", "weight", lambda t: t.to(torch.float8_e5m2), "a.weight .* type F8_E5M2"),
        ("ModelOpt NVFP4", "weight_scale_2", None, "no tensor a.weight_scale_2"),
        ("compressed NVFP4", "weight_scale", torch.Tensor.half, "a.weight_scale as F16"),
        ("MXFP4", "weight_blocks", lambda t: t[..., :8], r"a.weight_blocks as U8 \[32, 8, 8\]"),
    ],
)
def test_tensors(name, key, change, words, tmp_path):
    config, write = FORMATS[name]
    stored, _ = write(noise(32, 256))
    original = stored.pop(key)
    stored |= {key: change(original)} if change else {}
    with pytest.raises(InspanError, match=words):
        check_matrices(scheme_of(config), saved(tmp_path, {"a": stored}))


def test_quantised_tensors_under_a_plain_config(tmp_path):
    tensors = saved(tmp_path, {"a": FORMATS["fp8 block"][1](noise(32, 256))[0]})
    with pytest.raises(InspanError, match=r"a.weight .* F8_E4M3 .* names no scheme"):
        check_matrices(None, tensors)


def test_a_matrix_of_another_model_and_a_group_without_a_scale(tmp_path):
    config, write = FORMATS["GPTQ act-order"]
    stored, _ = write(noise(32, 256))
    stored["g_idx"][7] = 4
    weights = weights_of(saved(tmp_path, {"a": stored}), scheme_of(config))
    with pytest.raises(InspanError, match=r"a.weight as \[32, 256\], where .* \[32, 512\]"):
        weights.matrix("a", 32, 512)
    with pytest.raises(InspanError, match="g_idx that names a group"):
        weights.matrix("a", 32, 256)


@pytest.mark.parametrize(
    "stored, expected",
    [
        ({}, (None, None)),
        ({"k_scale": 0.5, "v_scale": [2.0]}, (0.5, 2.0)),
        ({"k_proj.k_scale": 0.5, "v_proj.output_scale": [1.0, 2.0]}, (0.5, 2.0)),
        ({"kv_scale": 0.25}, (0.25, 0.25)),
    ],
)
def test_cache_scales_in_each_spelling(stored, expected, tmp_path):
    scales = {name: torch.tensor(value) for name, value in stored.items()}
    weights = weights_of(saved(tmp_path, {"attention": scales}))
    assert (weights.cache_scale("key"), weights.cache_scale("value")) == expected
    assert weights.source.unused == []


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf"), []])
def test_a_cache_scale_that_nothing_can_be_divided_by(value, tmp_path):
    weights = weights_of(saved(tmp_path, {"attention": {"k_scale": torch.tensor(value)}}))
    with pytest.raises(InspanError, match=r"model-damaged.*attention.k_scale"):
        weights.cache_scale("key")


@pytest.mark.parametrize(
    "module, fix", [("model.norm", "the same model"), ("vision.ln_pre", "--language-model-only")]
)
def test_a_missing_tensor(module, fix):
    source = CheckpointWeights(Path("model"), {}, {"norm": module})
    with pytest.raises(InspanError, match=f"(?s)has no tensor {module}.weight.*{fix}"):
        Weights(source, torch.float32, torch.device("meta")).stacked({"norm": 8})


def test_modelopts_fp8_is_fp8_with_static_inputs():
    own = scheme_of({"quant_method": "modelopt", "quant_algo": "FP8"})
    assert own.rules == scheme_of(FORMATS["fp8 tensor"][0]).rules


def test_modelopts_list_gives_each_module_its_rule():
    scheme = scheme_of(modelopt_mixed(layers=2)[0])
    assert scheme.rule_for("model.layers.1.self_attn.q_proj").format == "fp8"
    assert scheme.rule_for("model.layers.1.mlp.experts.7.up_proj").format == "nvfp4"
    assert scheme.rule_for("model.layers.11.self_attn.q_proj") is None


def test_gpt_oss_with_its_experts_under_other_names():
    values = {"model_type": "gpt_oss", "quantization_config": FORMATS["Quark MXFP4"][0]}
    with pytest.raises(InspanError, match="gpt-oss's experts as quark"):
        read_scheme(Config(Path("config.json"), values))

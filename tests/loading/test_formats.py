"""Every safetensors format gives exactly its values, whichever part of it a rank takes."""

import re
from types import SimpleNamespace

import pytest
import torch

from inspan.checkpoint.weight_files import PICKLED_FILE, find_tensors
from inspan.kernels import embed
from inspan.model.sharding import Cut
from inspan.model.weights import bytes_of
from inspan.worker.loading import files, packing
from inspan.worker.loading.pickled import read_pickled
from tests.loading.support import noise, saved, scheme_of, values_of, weights_of
from tests.loading.writers import FORMATS, auto_round_config, gptq_format, mixed
from tests.parity.support import DEVICE

pytestmark = pytest.mark.gpu  # they run on the CPU too
ROWS, COLUMNS = 200, 576
ROW_CUTS = [(0, ROWS), (131, 190)]
COLUMN_CUTS = [(0, COLUMNS), (128, 384), (96, COLUMNS), (80, 410), (3, 4)]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "_CPU_CHUNK_VALUES", 70 * COLUMNS)
    monkeypatch.setattr(packing, "_GPU_CHUNK_VALUES", 70 * COLUMNS)
    monkeypatch.setattr(files, "_STAGING_BYTES", 10_000)
    monkeypatch.setattr(files, "_LEAST_SKIP_BYTES", 200)


def loaded(folder, config, stored, asked=None):
    return weights_of(saved(folder, {"a": stored}), scheme_of(config, asked))


def assert_loads_as(expected, folder, config, stored):
    matrix = loaded(folder, config, stored).matrix("a", *expected.shape)
    assert torch.equal(values_of(matrix, expected.shape[1]), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_any_cut(name, tmp_path):
    config, write = FORMATS[name]
    stored, values = write(noise(ROWS, COLUMNS))
    weights = loaded(tmp_path, config, stored)
    for rows in ROW_CUTS:
        for columns in COLUMN_CUTS:
            expected = values[slice(*rows), slice(*columns)]
            cuts = Cut(ROWS, *rows), Cut(COLUMNS, *columns)
            assert torch.equal(values_of(weights.matrix("a", *cuts), cuts[1].size), expected)
            assert torch.equal(weights.stacked({"a": cuts[0]}, cuts[1]).cpu(), expected)
    assert weights.source.unused == []


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"AWQ 96"}))
def test_memory_is_within_a_tenth_of_the_file(name, tmp_path):
    config, write = FORMATS[name]
    stored, _ = write(noise(128, 1024))
    size = bytes_of(loaded(tmp_path, config, stored).matrix("a", 128, 1024))
    assert size <= 1.1 * sum(tensor.nbytes for tensor in stored.values())


def test_fp8_keeps_its_input_scale_and_loses_minus_zero(tmp_path):
    config, write = FORMATS["fp8 Devstral"]
    weight = noise(32, 64)
    weight[0, 0] = -0.0
    stored, _ = write(weight)
    assert stored["weight"].view(torch.uint8)[0, 0] == 0x80
    matrix = loaded(tmp_path, config, stored).matrix("a", 32, 64)
    assert matrix.codes[0, 0] == 0
    assert matrix.input_scale == pytest.approx(0.05)


def test_rounding_to_fp8_while_loading_is_the_same_on_every_rank(tmp_path):
    weight = noise(ROWS, COLUMNS).bfloat16()
    weight[5] = 0
    tensors = saved(tmp_path, {"a": {"weight": weight}, "head": {"weight": weight.clone()}})
    weights = weights_of(tensors, scheme_of(None, "fp8"))
    whole = values_of(weights.matrix("a", ROWS, COLUMNS), COLUMNS)
    steps = weight.float().abs().amax(1, keepdim=True) / 448 / 512
    assert ((whole - weight).abs() <= weight.abs() / 15.9 + steps).all()
    assert not torch.equal(whole, weight.float())
    part = weights.matrix("a", ROWS, Cut(COLUMNS, 80, 410))
    assert torch.equal(values_of(part, 330), whole[:, 80:410])
    assert torch.equal(weights.matrix("head", ROWS, COLUMNS).cpu(), weight.float())


@pytest.mark.parametrize("name", ["GPTQ act-order", "fp8 tensor"])
def test_in_a_pickled_file(name, tmp_path):
    config, write = FORMATS[name]
    stored, values = write(noise(32, 128))
    torch.save({f"a.{key}": tensor for key, tensor in stored.items()}, tmp_path / PICKLED_FILE)
    weights = weights_of(find_tensors(tmp_path, read_pickled), scheme_of(config))
    assert torch.equal(values_of(weights.matrix("a", 32, 128), 128), values)


def test_gptq_that_only_says_that_it_is_symmetric(tmp_path):
    config, write = FORMATS["GPTQ v2"]
    stored, values = write(noise(32, 128))
    assert_loads_as(values, tmp_path, config | {"sym": True}, stored)


def test_zero_points_count_whichever_rule_names_the_module(tmp_path):
    stored, values = FORMATS["W4A16 zeros"][1](noise(32, 128))
    config, _ = mixed(b="W4A16", under_another_name="W4A16 zeros")
    assert_loads_as(values, tmp_path, config, stored)


@pytest.mark.parametrize("columns", [64, 200])
def test_an_embedding_with_a_rule_of_its_own(columns, tmp_path):
    config, writers = mixed(a="W4A16", table="W8A16")
    groups = config["config_groups"]
    groups["a"] |= {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    groups["table"]["targets"] = ["Embedding"]
    stored, values = writers["table"](noise(8, columns))
    weights = weights_of(saved(tmp_path, {"model.embed_tokens": stored}), scheme_of(config))
    tokens = torch.arange(8, device=DEVICE)
    rows = embed.reference(tokens, weights.matrix("embedding", 8, columns), torch.float32)
    assert torch.equal(rows.cpu(), values)


def test_rows_past_the_end_are_zero(tmp_path):
    config, write = FORMATS["AWQ"]
    stored, values = write(noise(40, 64))
    matrix = loaded(tmp_path, config, stored).matrix("a", Cut(40, 32, 64), 64)
    assert torch.equal(values_of(matrix, 64), torch.cat([values[32:], torch.zeros(24, 64)]))


@pytest.mark.parametrize(
    "names, counts",
    [
        (["W4A16", "W4A16", "W8A16"], [32, 16]),
        (["W4A16 act-order", "W4A16 act-order", "W4A16"], [32, 16]),
        (["compressed fp8 tensor", "compressed fp8 channel", "compressed fp8 channel"], [16, 32]),
    ],
)
def test_neighbours_that_agree_share_a_matrix(names, counts, tmp_path):
    config, writers = mixed(**dict(zip("abc", names, strict=True)))
    parts = {part: write(noise(16, 128, seed=ord(part))) for part, write in writers.items()}
    tensors = saved(tmp_path, {part: stored for part, (stored, _) in parts.items()})
    matrices = weights_of(tensors, scheme_of(config)).matrices(dict.fromkeys("abc", 16), 128)
    assert list(map(len, matrices)) == counts
    actual = torch.cat([values_of(matrix, 128) for matrix in matrices])
    assert torch.equal(actual, torch.cat([values for _, values in parts.values()]))


@pytest.mark.parametrize(
    "names, bits",
    [
        (["W4A16", "W8A16", "W4A16 zeros", "W4A16"], 8),
        (["W4A16 act-order", "W4A16 act-order", "W4A16", "W4A16"], 4),
        (["compressed fp8 tensor", "compressed fp8 block"] * 2, 8),
        (["compressed NVFP4"] * 4, 4),
        (["compressed NVFP4", "compressed MXFP4"] * 2, None),
        (["W4A16 act-order", "W4A16"] * 2, None),
        (["W4A16", "compressed fp8 channel"] * 2, None),
    ],
)
def test_experts_in_different_formats(names, bits, tmp_path):
    modules = ["0.gate", "0.up", "1.gate", "1.up"]
    config, writers = mixed(**dict(zip(modules, names, strict=True)))
    parts = {m: writers[m](noise(16, 256, seed=seed)) for seed, m in enumerate(modules)}
    tensors = saved(tmp_path, {module: stored for module, (stored, _) in parts.items()})
    weights = weights_of(tensors, scheme_of(config))
    matrix = weights.by_expert(Cut.all_of(2), {"gate": 16, "up": 16}, Cut(256, 64, 256))
    assert (None if torch.is_tensor(matrix) else matrix.packing.bits) == bits
    actual = torch.cat([values_of(matrix[expert], 192) for expert in range(2)])
    assert torch.equal(actual, torch.cat([values[:, 64:] for _, values in parts.values()]))


@pytest.mark.parametrize(
    "name",
    ["W4A16", "W4A16 zeros", "W8A16", *(n for n in FORMATS if re.match("compressed .*8", n))],
)
def test_as_compressed_tensors_unpacks_it(name, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    config, write = FORMATS[name]
    stored, _ = write(noise(256, 384))
    group = config["config_groups"]["group_0"]
    scheme = library.quantization.QuantizationScheme(
        targets=["Linear"], weights=group["weights"] | {"actorder": None}
    )
    compressor = library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    exact = stored | {"weight_scale": stored["weight_scale"].float()}
    assert_loads_as(compressor.decompress(exact, scheme)["weight"], tmp_path, config, stored)


@pytest.mark.parametrize("name", ["compressed NVFP4", "compressed MXFP4"])
def test_fp4_as_compressed_tensors_unpacks_it(name, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    config, write = FORMATS[name]
    stored, _ = write(noise(64, 128))
    weights = config["config_groups"]["group_0"]["weights"]
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    expected = compressor.decompress(stored, scheme)["weight"]  # in bfloat16
    actual = values_of(loaded(tmp_path, config, stored).matrix("a", 64, 128), 128)
    torch.testing.assert_close(actual, expected.float(), atol=0, rtol=2**-7)


def test_auto_round_with_other_bits_for_one_module(tmp_path):
    stored, values = gptq_format(8, 32, symmetric=False, version="gptq_v2")[1](noise(32, 128))
    own = {"a": {"bits": 8, "group_size": 32, "sym": False}, "b": {"bits": 16}}
    assert_loads_as(values, tmp_path, auto_round_config("auto_round", extra_config=own), stored)


def test_awq_as_compressed_tensors_unpacks_it(tmp_path):
    library = pytest.importorskip("compressed_tensors.entrypoints.convert")
    if not (converter := getattr(library, "AutoAWQConverter", None)):
        pytest.skip("this release of compressed-tensors cannot read AWQ")
    config, write = FORMATS["AWQ"]
    stored, _ = write(noise(64, 128))
    fields = converter.unpack_awq(stored["qweight"], stored["qzeros"], 4)
    codes, zeros = (plane & 15 for plane in converter.reverse_awq_order(*fields, 4))
    scales = stored["scales"].float().repeat_interleave(64, 0)
    assert_loads_as(((codes - zeros.repeat_interleave(64, 0)) * scales).T, tmp_path, config, stored)


@pytest.mark.parametrize("name", ["fp8 block", "fp8 Devstral"])
def test_fp8_as_transformers_unpacks_it(name, tmp_path):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config, write = FORMATS[name]
    stored, _ = write(noise(256, 384))
    unpack = library.Fp8Dequantize(SimpleNamespace())._dequantize_one
    assert_loads_as(unpack(stored["weight"], stored["weight_scale_inv"]), tmp_path, config, stored)


def test_mxfp4_as_transformers_unpacks_it(tmp_path):
    library = pytest.importorskip("transformers.integrations.mxfp4")
    config, write = FORMATS["MXFP4"]
    stored, _ = write(noise(48, 96))
    planes = (plane[None] for plane in stored.values())
    expected = library.convert_moe_packed_tensors(*planes, dtype=torch.float32)[0].T
    assert_loads_as(expected.cpu(), tmp_path, config, stored)


def test_gptq_as_autogptq_packed_and_unpacked_it(tmp_path):
    """The words and values are those of one output in AutoGPTQ 0.7.1's QuantLinear."""
    codes = torch.tensor([0x52FC9630, 0xDA741EB8] * 2 + [0xAD0369CF, 0x258BE147] * 2)
    stored = {
        "qweight": codes.int()[:, None].expand(8, 8),
        "qzeros": torch.tensor([[0xECA86420], [0x0DB97531]]).int(),
        "scales": torch.tensor([[0.5], [2.0]]).half().expand(2, 8),
        "g_idx": torch.arange(64).int() % 2,
    }
    config = FORMATS["GPTQ act-order"][0] | {"group_size": 32}
    values = values_of(loaded(tmp_path, config, stored).matrix("a", 8, 64), 64)[0].tolist()
    assert values[:12] == [-0.5, 2, 2.5, 14, 5.5, 26, 0.5, 6, 3.5, 18, 6.5, -2]
    assert values[-4:] == [5, 12, 2, 0]

"""--load-format dummy gives what a real checkpoint would, with random values."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.checkpoint.tensors import StoredTensor
from inspan.core.model.quantisation import Scheme
from inspan.families import read_spec
from inspan.kernels.packed.layout import Packed
from inspan.model.sharding import Cut
from inspan.model.weights import Weights, bytes_of
from inspan.worker.loading import dummy, ggml
from tests.loading.support import noise, saved, scheme_of, values_of, weights_of
from tests.loading.writers import FORMATS
from tests.parity.support import DEVICE

pytestmark = pytest.mark.gpu  # they run on the CPU too
ROWS, COLUMNS = 64, 512
MODEL = {
    "model_type": "qwen3_moe",
    "vocab_size": ROWS,
    "hidden_size": COLUMNS,
    "intermediate_size": ROWS,
    "moe_intermediate_size": ROWS,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_experts": 2,
    "num_experts_per_tok": 1,
}


def random_weights(folder, scheme):
    (folder / "config.json").write_text(json.dumps(MODEL))
    spec = replace(read_spec(Config.of_model(folder)), quantisation=scheme)
    source = dummy.RandomWeights(folder, spec, 0)
    return Weights(source, torch.float32, torch.device(DEVICE), layer=1)


def expert(weights, columns):
    return weights.by_expert(Cut(2, 1, 2), {"expert_up": ROWS}, columns)[0]


def assert_sane_however_sharded(weights):
    whole = values_of(expert(weights, COLUMNS), COLUMNS)
    assert 0.015 < whole.std() < 0.026
    assert whole.mean().abs() < 0.003
    part = expert(weights, Cut(COLUMNS, 160, 400))
    assert torch.equal(values_of(part, 240), whole[:, 160:400])


@pytest.mark.parametrize("name", FORMATS)
def test_each_scheme(name, tmp_path):
    config, write = FORMATS[name]
    weights = random_weights(tmp_path, scheme_of(config))
    assert_sane_however_sharded(weights)
    tensors = saved(tmp_path, {"a": write(noise(ROWS, COLUMNS))[0]})
    real = weights_of(tensors, scheme_of(config)).matrix("a", ROWS, COLUMNS)
    random = expert(weights, COLUMNS)
    assert (random.packing, bytes_of(random)) == (real.packing, bytes_of(real))
    assert (random.order is None) == (real.order is None)
    assert (random.input_scale is None) == (real.input_scale is None)


@pytest.mark.parametrize("name", ggml.TYPES)
def test_each_type_in_a_gguf_header(name, tmp_path, monkeypatch):
    stored = StoredTensor(tmp_path / "absent", name, (ROWS, COLUMNS), 0, 0)
    header = {"model.layers.1.mlp.experts.1.up_proj.weight": stored}
    monkeypatch.setattr(dummy, "open_checkpoint", lambda _: SimpleNamespace(tensors=header.copy))
    weights = random_weights(tmp_path, Scheme("gguf"))
    assert expert(weights, COLUMNS).packing == ggml.TYPES[name][0].packing
    assert_sane_however_sharded(weights)


@pytest.mark.parametrize(
    "name, changes, packed",
    [
        ("AWQ", {}, {"query", "gate", "first gate"}),
        ("AWQ", {"modules_to_not_convert": ["self_attn", "gate"]}, {"gate", "first gate"}),
        ("fp8 block", {"ignored_layers": ["model.language_model.layers.1"]}, {"first gate"}),
        ("fp8 block", {"modules_to_not_convert": ["model.layers.*.mlp"]}, {"query"}),
        ("GPTQ", {"lm_head": True, "dynamic": {"-:.*gate_proj": {}}}, {"query", "head"}),
        ("GPTQ", {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, {"query"}),
        ("W4A16", {"ignore": [r"re:.*layers\.0\."]}, {"query", "gate", "head"}),
        ("MXFP4", {}, set()),
    ],
)
def test_the_configs_lists_are_honoured(name, changes, packed, tmp_path):
    weights = random_weights(tmp_path, scheme_of(FORMATS[name][0] | changes))
    matrices = {p: weights.matrix(p, ROWS, 64) for p in ("embedding", "query", "gate", "head")}
    matrices["first gate"] = dataclasses.replace(weights, layer=0).matrix("gate", ROWS, 64)
    assert {part for part, matrix in matrices.items() if isinstance(matrix, Packed)} == packed

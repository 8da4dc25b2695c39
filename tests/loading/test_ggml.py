"""Random blocks of every GGML type, against the `gguf` package's unpacker."""

import dataclasses

import numpy as np
import pytest
import torch

from inspan.checkpoint.ggml import BLOCKS
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, TiledHeads
from inspan.kernels.packed.grids import GRIDS, ZERO, table
from inspan.model.sharding import Cut
from inspan.model.weights import bytes_of
from inspan.worker.loading import packing
from tests.loading.support import values_of, weights_of
from tests.parity.support import needs_gpu

TYPES = sorted(BLOCKS.keys() - FLOAT_TYPES.keys())
ROWS, COLUMNS = 24, 768


def random_blocks(path, name):
    """Any bytes are a block, unless its scale is not finite or its values are tiny or huge."""
    gguf = pytest.importorskip("gguf")
    kind, block = gguf.GGMLQuantizationType[name], BLOCKS[name]
    count = ROWS * COLUMNS // block.values
    data = np.random.default_rng(0).integers(256, size=(12 * count, block.bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(data, kind)
    largest = np.abs(values).max(1)
    kept = np.flatnonzero((largest > 1e-6) & (largest < 1e6))[:count]
    path.write_bytes(b"odd" + data[kept].tobytes())
    stored = StoredTensor(path, name, (ROWS, COLUMNS), 3, count * block.bytes)
    return stored, torch.from_numpy(values[kept]).view(ROWS, COLUMNS)


@pytest.mark.parametrize("name", TYPES)
def test_any_cut(name, tmp_path):
    stored, values = random_blocks(tmp_path / "blocks", name)
    weights = weights_of({"a.weight": stored})
    assert bytes_of(weights.matrix("a", ROWS, COLUMNS)) <= 1.04 * stored.size
    for start, stop in [(0, COLUMNS), (256, 512), (384, COLUMNS), (96, 320), (272, 601)]:
        rows, columns = Cut(ROWS, 5, 20), Cut(COLUMNS, start, stop)
        expected = values[5:20, start:stop]
        assert torch.equal(values_of(weights.matrix("a", rows, columns), columns.size), expected)
        assert torch.equal(weights.stacked({"a": rows}, columns).cpu(), expected)


@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_is_that_of_the_gguf_package(name):
    theirs = getattr(pytest.importorskip("gguf").quants, name)
    theirs.init_grid()
    levels = table(name, torch.device("cpu")).numpy().astype(int) - ZERO
    assert np.array_equal((levels - 1) / 8 if "IQ1" in name else levels, theirs.grid[0, 0])


@pytest.mark.parametrize("name", ["Q4_K", "IQ1_M", "IQ2_XXS"])
def test_columns_of_tiled_heads(name, tmp_path):
    stored, values = random_blocks(tmp_path / "blocks", name)
    weights = weights_of(
        {"a.weight": dataclasses.replace(stored, tiled=TiledHeads(1, 0, 2, 3, 128))}
    )
    expected = values.view(ROWS, 3, 2, 128).transpose(1, 2).flatten(1)[:, 384:]
    assert torch.equal(values_of(weights.matrix("a", ROWS, Cut(COLUMNS, 384, 768)), 384), expected)


@pytest.mark.parametrize("gate", ["Q4_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("up", TYPES)
def test_experts_of_two_types_stay_packed_and_exact(gate, up, tmp_path):
    parts = {"gate": gate, "up": up}
    blocks = {part: random_blocks(tmp_path / part, name) for part, name in parts.items()}
    weights = weights_of({f"0.{part}.weight": stored for part, (stored, _) in blocks.items()})
    matrix = weights.by_expert(Cut.all_of(1), dict.fromkeys(parts, ROWS), Cut(COLUMNS, 128, 768))
    assert matrix.packing.bits <= 8
    expected = torch.cat([values[:, 128:] for _, values in blocks.values()])
    assert torch.equal(values_of(matrix[0], 640), expected)


def test_rows_in_interleaved_rope_order(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_CPU_CHUNK_VALUES", 11 * COLUMNS)
    stored, values = random_blocks(tmp_path / "blocks", "Q5_K")
    weights = weights_of({"a.weight": dataclasses.replace(stored, interleaved_head=8)})
    rows = [8, 10, 12, 14, 9, 11, 13, 15, 16, 18, 20, 22, 17, 19, 21, 23]
    matrix = weights.matrix("a", Cut(ROWS, 8, 24), COLUMNS)
    assert torch.equal(values_of(matrix, COLUMNS), values[rows])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("up", TYPES)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_gpu_converts_blocks_as_the_cpu_does(up, is_mixed, tmp_path):
    (path := tmp_path / "blocks").write_bytes(np.random.default_rng(0).bytes(2 * ROWS * COLUMNS))
    types = {"0.gate.weight": "Q6_K" if is_mixed else up, "0.up.weight": up}
    weights = weights_of(
        {n: StoredTensor(path, t, (ROWS, COLUMNS), 0, 0) for n, t in types.items()}
    )
    on_gpu, on_cpu = (
        own.by_expert(Cut.all_of(1), {"gate": ROWS, "up": ROWS}, Cut(COLUMNS, 128, 700))
        for own in (weights, dataclasses.replace(weights, device=torch.device("cpu")))
    )
    for name, plane in on_cpu.planes.items():
        actual = on_gpu.planes[name].cpu()
        torch.testing.assert_close(actual, plane, rtol=0, atol=1e-30, equal_nan=True)

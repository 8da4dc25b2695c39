import contextlib
import re
import subprocess
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from inspan import LLM
from inspan.kernels import choice, tiles
from inspan.kernels.attention import decode_attention, prefill_attention
from inspan.kernels.linear import matvec, product
from inspan.kernels.moe import grouped_product
from inspan.kernels.toolchain import Target
from inspan.worker.tuning import tile_search
from tests.caches import empty_but_for_c_kernels
from tests.parity.llama_like import run_traffic, saved_model
from tests.parity.support import DEVICE, assert_matches_in, needs_gpu


class Tile(NamedTuple):
    rows: int


@tiles.tunable("test_tiles", lambda size: [Tile(2 * size), None])
def tile_for(size):
    return Tile(size)


@pytest.fixture(autouse=True)
def _own_tiles(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "measured", {})
    monkeypatch.setenv("XDG_CACHE_HOME", empty_but_for_c_kernels(tmp_path))


def tune(folder):
    command = [sys.executable, "-m", "inspan", "bench", "--tune", "--model", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_saved_tiles_replace_the_tables_while_they_are_candidates():
    with tiles.recording_lookups() as lookups:
        assert [tile_for(size) for size in (1, 2, 3)] == [(1,), (2,), (3,)]
    first, second, third = lookups
    assert lookups[first] == [(1,), (2,), None]
    tiles.measured.update({first: Tile(2), second: None, third: Tile(99)})
    path, notices = tiles.file_for("a card"), []
    tiles.save(path)
    tiles.measured.clear()
    tiles.load(tiles.file_for("another card"), notices.append)
    assert not notices and tile_for(1).rows == 1
    tiles.load(path, notices.append)
    assert (tile_for(1).rows, tile_for(2), tile_for(3).rows) == (2, None, 3)


def test_a_file_of_the_first_release_is_found_and_used(monkeypatch):
    card = Target(False, False, 32, True, 20, None)
    monkeypatch.setattr(choice, "target", lambda: card)
    monkeypatch.setattr(choice, "triton", SimpleNamespace(__version__="3.6.0"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Radeon 8060S Graphics")
    path = tiles.cache_folder() / "tiles-v1/5f5f1c466f4f6cfa.json"
    path.parent.mkdir(parents=True)
    path.write_text(
        '{"decode_attention 256 False":[64,256,5],"prefill_attention 128 2":[128,64,128,3],'
        '"matvec 6144 4096 4":[2,1024,32],"product 16 6144 4096 False":null,'
        '"product 16 6144 4096 False False":[16,64,256,3,4,8],'
        '"product 16 6144 4096 False True":[16,128,128,3,8,1],'
        '"grouped_product 16 2048 True 2":[16,32,256,4,6]}'
    )
    tiles.load(choice.tiles_file(), print)
    assert decode_attention.tile_for(256, False) == (64, 256, 5)
    assert prefill_attention.tile_for(128, 2) == (128, 64, 128, 3)
    assert matvec.tile_for(6144, 4096, 4) == (2, 1024, 32)
    assert product.tile_for(16, 6144, 4096, False) is None
    assert product.fp8_tile_for(16, 6144, 4096, False, True) == (16, 128, 128, 3, 8, 1)
    assert grouped_product.tile_for(16, 2048, True, 2) == (16, 32, 256, 4, 6)


def test_a_key_does_not_depend_on_the_tables_module():
    moved = tiles.tunable("first_name", lambda size: [])(lambda size: Tile(size))
    with tiles.recording_lookups() as lookups:
        moved(4)
    assert list(lookups) == ["first_name 4"]


def test_tuning_passes_over_a_tile_that_crashes_the_compiler(monkeypatch):
    pytest.importorskip("triton")

    def forward():
        if (tile := tile_for(5)) == (10,):
            raise RuntimeError("PassManager::run failed")
        return tile_search.Timing(1.0 if tile is None else 2.0, torch.ones(1, 4))

    monkeypatch.setattr(tile_search, "time_step", lambda step: step()())
    monkeypatch.setattr(tile_search, "compiling_only", contextlib.nullcontext)
    tile_search.tune(lambda: forward, set(), lambda: None)
    assert tiles.measured == {"test_tiles 5": None}


def test_a_damaged_file_is_named_and_not_used(tmp_path):
    path, notices = tmp_path / "tiles.json", []
    path.write_text('{"test_tiles 1": [2')
    tiles.load(path, notices.append)
    assert str(path) in notices[0] and tile_for(1) == (1,)


@pytest.mark.skipif(DEVICE != "cpu", reason="there is a GPU to tune")
def test_tuning_without_a_gpu_says_so(pytestconfig):
    ran = tune(pytestconfig.rootpath / "benchmarks/shapes/qwen3-0.6b")
    assert ran.returncode == 1 and "[not-enough-gpus]" in ran.stderr
    assert "Traceback" not in ran.stderr


@pytest.mark.gpu
@needs_gpu
def test_a_tuned_engine_still_matches_transformers(tmp_path, capfd):
    model = saved_model("llama", tmp_path)
    ran = tune(tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert re.search(r"GB/s\n.*\nShare of the bandwidth: \d+%\n```\n$", ran.stderr)
    with LLM(tmp_path, max_num_batched_tokens=400, num_gpu_blocks_override=2000) as llm:
        results = run_traffic(llm, rows=100)
    assert "measured tiles" in capfd.readouterr().err
    assert_matches_in("bfloat16", model, results)

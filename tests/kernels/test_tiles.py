import subprocess
import sys
from typing import NamedTuple

import pytest

from inspan import LLM
from inspan.kernels import tiles
from tests.caches import empty_but_for_c_kernels
from tests.parity.support import DEVICE, assert_matches
from tests.parity.test_random_weights import TOLERANCES, needs_gpu, run_traffic, saved_model


class Tile(NamedTuple):
    rows: int


@tiles.tunable(lambda size: [Tile(2 * size), None])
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
    with LLM(tmp_path, max_num_batched_tokens=400, num_gpu_blocks_override=2000) as llm:
        results = run_traffic(llm, rows=100)
    assert "measured tiles" in capfd.readouterr().err
    assert_matches(model, results, TOLERANCES["bfloat16"])

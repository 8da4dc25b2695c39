"""MiniMax-M2, with seeded random weights, against transformers."""

import copy
import json

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.families import read_spec
from inspan.families.foreign_keys import unread_keys
from inspan.front.model.served_model import open_model
from tests.families.published import MINIMAX_M2
from tests.parity.dense_families import engine, run_traffic
from tests.parity.routed_models import MINIMAX, quantised, saved_model
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    assert_matches,
    layout,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, saved_model("minimax_m2", MINIMAX, folder)


@on_the_cpu
def test_on_three_ranks_of_which_two_share_a_kv_head(saved, capfd):
    with engine(saved[0], "float32", **layout(tp=3), enable_expert_parallel=True) as llm:
        results = run_traffic(llm)
    assert_matches(saved[1], results, TOLERANCES["float32"])
    assert "unused" not in capfd.readouterr().err


@on_the_cpu
def test_fp8_in_a_pipeline(saved, tmp_path):
    packed, model = quantised(saved[0], tmp_path, "fp8 block")
    with engine(packed, "float32", **layout(pp=2)) as llm:
        results = llm.generate([list(range(3, 100)), [7, 8]], scored(6))
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.mark.gpu
@needs_gpu
def test_on_the_gpu(saved):
    with engine(saved[0], "float32") as llm:
        assert worker(llm).graphs
        results = llm.generate([list(range(3, 100)), [7, 8]], [scored(20), scored(8)])
    assert_matches(copy.deepcopy(saved[1]).to(DEVICE), results, TOLERANCES["float32"])


def test_the_published_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MINIMAX_M2))
    spec = read_spec(config := Config.of_model(tmp_path))
    assert unread_keys(config) == [] and spec.layers[0].mixer.rope.share == 0.5
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_spec(Config.of_model(tmp_path)) == spec
    settings = Settings(model=str(tmp_path), load_format="dummy", skip_tokenizer_init=True)
    served = open_model(settings, print).spec
    assert (served.dtype, served.quantisation.method) == ("bfloat16", "fp8")


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"attn_type_list": [0, 1]}, "linear attention"),
        ({"qk_norm_type": "per_head"}, "qk_norm_type"),
        ({"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ({"use_routing_bias": False}, "use_routing_bias"),
    ],
)
def test_what_would_run_wrongly_is_refused(saved, changes, words):
    with pytest.raises(InspanError, match=words):
        read_spec(Config.of_model(saved[0]).changed(**changes))

"""GLM-4.5 and its MTP head, with seeded random weights, against transformers."""

import copy

import pytest
import torch

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.families import read_spec
from inspan.kernels.suite import REFERENCE
from inspan.model.moe import MoE
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from tests.parity.dense_families import engine, run_traffic
from tests.parity.routed_models import (
    GLM,
    add_mtp_head,
    assert_head_matches,
    quantised,
    saved_model,
)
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
    model = saved_model("glm4_moe", GLM, folder)
    return folder, model, add_mtp_head(model, folder)


@on_the_cpu
def test_drafting_on_two_ranks(saved, capfd):
    drafts = {"num_speculative_tokens": 1}
    with engine(saved[0], "float32", **layout(tp=2), speculative_config=drafts) as llm:
        results = run_traffic(llm)
    assert_matches(saved[1], results, TOLERANCES["float32"])
    said = capfd.readouterr().err
    assert "from the MTP head" in said and "without the MTP" not in said and "unused" not in said


@on_the_cpu
def test_awq_in_a_pipeline(saved, tmp_path):
    packed, model = quantised(saved[0], tmp_path, "AWQ")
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


def test_the_head_gives_the_logits_of_transformers(saved):
    assert_head_matches(*saved)


def test_score_biases_are_not_rounded_to_16_bits(saved):
    folder, model, _ = saved
    spec = read_spec(Config.of_model(folder))
    source = CheckpointWeights.of_model(folder, spec)
    weights = Weights(source, torch.bfloat16, torch.device("cpu"), layer=1)
    routing = MoE(spec, spec.layers[1].feed_forward, REFERENCE, weights)._experts.routing
    assert routing.score_bias.equal(model.model.layers[1].mlp.gate.e_score_correction_bias)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"n_group": 4}, "2 of 4 groups"),
        ({"topk_group": 4}, "4 of 3 groups"),
        ({"num_experts_per_tok": 7}, "7 of 9 experts"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"moe_layer_freq": 2}, "every few layers"),
    ],
)
def test_routing_that_cannot_run_is_refused(saved, changes, words):
    with pytest.raises(InspanError, match=words):
        read_spec(Config.of_model(saved[0]).changed(**changes))

"""Models from transformers on our scheduler, attention and cache, in one process."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inspan.core.errors import InspanError
from inspan.core.protocol.messages import Load, Model
from inspan.core.protocol.pools import Capacity, Full, Pool, StepLimits
from inspan.core.protocol.ranks import Placement
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.front.model import fallback
from inspan.front.model.served_model import open_model
from inspan.kernels.suite import REFERENCE
from inspan.scheduler.scheduler import Scheduler
from inspan.worker.device import Device
from inspan.worker.fallback.loading import load_fallback
from inspan.worker.fallback.survey import survey
from inspan.worker.step.runner import Runner
from tests.checkpoint.mock_hub import REPO, mock_hub
from tests.fallback_models import BUILT_IN, remote_model, saved_model

LENGTH = 48
CPU = Device(torch.device("cpu"), "CPU", 1, REFERENCE, "float32")


@pytest.fixture(autouse=True)
def _remote_code_stays_out_of_the_users_home(tmp_path_factory, monkeypatch):
    modules = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)


@torch.inference_mode()
def served(folder, device=CPU, notify=print, **settings):
    settings = Settings(model=str(folder), block_size=4, **settings)
    spec = survey(settings, str(folder)).spec
    load = Load(settings, Model(str(folder), spec), Placement(0, (), 1, b""), {})
    return load_fallback(load, device, spec.max_length, lambda _: id, lambda: None, notify)


@torch.inference_mode()
def worst_gap(model, decoder):
    """In log-probabilities, over sequences that share steps, a prefix and too few pages."""
    runner = Runner(decoder, CPU, None, StepLimits(LENGTH, 3, 13, 4))
    pools = tuple(Pool(keeps, 14) for keeps in {Full(): 0, **dict(runner.pools.page_bytes)})
    scheduler = Scheduler(Capacity(LENGTH, 3, 13, 4, pools=pools))
    runner.pools.allocate(pools)
    tokens = random.Random(0).choices(range(5, 200), k=60)
    prompts = [tokens[:35], tokens[40:43], tokens[45:], tokens[:22]]
    outputs = [[] for _ in prompts]
    for index, prompt in enumerate(prompts):
        scheduler.add(Request(index, prompt, 6, Sampling(temperature=0, logprobs=5)))
    while plan := scheduler.plan():
        for output in scheduler.complete(runner.collect(runner.launch(plan))):
            outputs[output.request_id] += zip(output.tokens, output.logprobs, strict=True)

    gaps = []
    for prompt, made in zip(prompts, outputs, strict=True):
        text = torch.tensor([prompt + [token for token, _ in made[:-1]]])
        expected = model(input_ids=text, use_cache=False).logits[0, -6:].log_softmax(1)
        for row, (_, scores) in zip(expected, made, strict=True):
            gaps.append(row[scores.top_tokens] - torch.tensor(scores.top_logprobs))
    return float(torch.cat(gaps).abs().max())


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_of_transformers_matches_its_plain_pass(name, tmp_path):
    model = saved_model(tmp_path, name, **BUILT_IN[name])
    assert worst_gap(model, served(tmp_path)) < 2e-3


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        ("lfm2", {"full_attn_idxs": [2]}, "layers of the type conv"),
        ("bloom", {}, "no position_ids"),
        ("falcon", {"alibi": True}, "mask or bias|ours does not apply|AttentionInterface"),
        ("llama", {"head_dim": 512}, "size 512"),
        ("llama", {"is_causal": False}, "neither causal nor"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "no causal language"),
        ("bart", {"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_what_the_config_shows_is_refused_without_weights(name, changes, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name} | changes))
    with pytest.raises(InspanError, match=f"model-unsupported.*({reason})"):
        survey(Settings(model=str(tmp_path)), str(tmp_path))


def test_positions_that_do_not_start_at_zero_are_refused(tmp_path):
    saved_model(tmp_path, "roberta", is_decoder=True)
    with pytest.raises(InspanError, match=r"model-unsupported.*positions from zero"):
        served(tmp_path)


def test_a_rope_that_changes_with_the_length_ends_the_context_there(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    model = saved_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=48)
    found = survey(Settings(model=str(tmp_path)), str(tmp_path))
    assert found.spec.max_length == 48
    assert "(longrope) changes past 48 tokens" in found.notes[0]
    assert worst_gap(model, served(tmp_path)) < 2e-3


@pytest.mark.parametrize(
    "quirk, reason",
    [
        ("hidden = hidden + 1e-6 * hidden.roll(1, 1)", "outside attention"),
        ("hidden = hidden * (1 + torch.arange(hidden.shape[1])[:, None])", "place in the step"),
        (
            "hidden = hidden * (1 + (position_ids is not None and position_ids.max() > 99))",
            "differ",
        ),
        ("mask = mask if mask is None else mask + 1", "mask or bias"),
        ("raise KeyError('oops')", "raised KeyError: 'oops'"),
    ],
    ids=["a faint recurrence", "places for positions", "the step's length", "a bias", "a bug"],
)
def test_remote_code_that_would_run_wrongly_is_refused(quirk, reason, tmp_path):
    remote_model(tmp_path, quirk)
    with pytest.raises(InspanError, match=f"model-unsupported.*{reason}"):
        served(tmp_path, trust_remote_code=True)


def test_remote_code_does_not_run_without_the_flag(tmp_path):
    remote_model(tmp_path)
    witness = tmp_path / "ran"
    (tmp_path / "toy.py").write_text(f"open({str(witness)!r}, 'w').close()")
    with pytest.raises(InspanError, match=r"(?s)model-unsupported.*--trust-remote-code"):
        served(tmp_path)
    assert not witness.exists()


def test_from_the_hub_code_comes_with_the_flag_and_weights_after_it(tmp_path, monkeypatch):
    remote_model(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    monkeypatch.setattr(fallback, "_survey", lambda settings, path: survey(settings, str(path)))
    settings = {"model": REPO}
    with mock_hub(files, tmp_path / "cache") as hub:
        with pytest.raises(InspanError, match="--trust-remote-code"):
            open_model(Settings(**settings), print)
        assert hub.sent == ["config.json"]
        open_model(Settings(**settings, trust_remote_code=True), print)
    assert hub.sent == ["config.json", "toy.py", "model.safetensors"]


@pytest.mark.parametrize(
    "tensor, problem", [(None, "has no tensor"), (torch.ones(3), r"as \[3\], not \[64\]")]
)
def test_weights_are_never_made_up(tensor, problem, tmp_path):
    saved_model(tmp_path, "olmo2")
    tensors = load_file(tmp_path / "model.safetensors") | {"model.norm.weight": tensor}
    kept = {name: values.clone() for name, values in tensors.items() if values is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InspanError, match=f"model-damaged.*{problem}"):
        served(tmp_path)


def test_dummy_weights_need_no_file(tmp_path):
    saved_model(tmp_path, "olmo2")
    (tmp_path / "model.safetensors").unlink()
    assert len(served(tmp_path, load_format="dummy").caching) == 2


def test_overrides_reach_transformers(tmp_path):
    saved_model(tmp_path, "olmo2")
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    stored = transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, rope_parameters=stored | rope
    )
    assert worst_gap(model, served(tmp_path, hf_overrides={"rope_scaling": rope})) < 1e-4


def test_a_tensor_that_transformers_would_drop_from_a_layer(tmp_path):
    saved_model(tmp_path, "olmo2")
    tensors = {
        name: values.clone() for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(
        tensors | {"model.layers.1.mlp.up_proj.bias": torch.ones(3)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InspanError, match=r"model-damaged.*up_proj.bias"):
        served(tmp_path)

import gc
import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inspan import InspanError
from inspan.core.model.lora import reopen_adapter
from inspan.core.protocol.request import Request, Sampling
from inspan.core.settings import Settings
from inspan.engine.adapters import AdapterFiles
from inspan.front.model.adapters import Adapters, lora_modules
from inspan.front.model.served_model import spec_of_config
from tests.adapters import saved_adapter

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}


@pytest.fixture(scope="module")
def model():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **SIZES))


@pytest.fixture(scope="module")
def adapters_with(model, tmp_path_factory):
    model.config.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    spec = spec_of_config(Settings(model=str(folder)), folder)
    return lambda **settings: Adapters(Settings(model=str(folder), **settings), spec)


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "options, named",
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "lm_head"]}, "changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
        ({"r": 17}, "Start with --max-lora-rank 17"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_applied_is_refused_by_name(model, adapters_with, tmp_path, options, named):
    saved_adapter(model, tmp_path, **options)
    with pytest.raises(InspanError, match=named):
        adapters_with().read(str(tmp_path))


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"an_option_of_next_year": {"on": 1}}, "an_option_of_next_year"),
        ({"r": 4}, "its rank is 4"),
        ({"r": "eight"}, r"\$\.r"),
        ({"target_modules": ["q_proj"]}, "down_proj, which target_modules leaves out"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which exclude_modules leaves out"),
        ({"layers_to_transform": 0}, "layers_to_transform leaves out"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ({"lora_alpha": float("inf")}, "lora_alpha"),
        ({"target_modules": "(.*.*)*x"}, "which target_modules leaves out"),  # with no backtracking
    ],
)
def test_a_config_that_does_not_fit_its_weights(model, adapters_with, tmp_path, changes, named):
    saved_adapter(model, tmp_path, target_modules=["q_proj", "v_proj", "down_proj"])
    change_config(tmp_path, **changes)
    with pytest.raises(InspanError, match=named):
        adapters_with().read(str(tmp_path))


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"intermediate_size": 32}, r"down_proj of \[16, 32\]"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_an_adapter_of_another_model(adapters_with, tmp_path, changes, named):
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2} | changes)
    saved_adapter(transformers.LlamaForCausalLM(config), tmp_path)
    with pytest.raises(InspanError, match=named):
        adapters_with().read(str(tmp_path))


def test_patterns_that_look_ahead_or_would_backtrack(model, adapters_with, tmp_path):
    saved_adapter(model, tmp_path, target_modules=r"^(?!.*visual).*\.q_proj")
    digest = adapters_with().read(str(tmp_path)).adapter.digest
    change_config(tmp_path, alpha_pattern={"(.*.*)*x": 1}, rank_pattern={"(.*.*)*x": 1})
    assert adapters_with().read(str(tmp_path)).adapter.digest == digest


def test_the_flags_set_the_room(model, adapters_with, tmp_path):
    saved_adapter(model, tmp_path, r=20)
    assert adapters_with(lora_modules=(f"a={tmp_path}",)).spec.rank == 20
    narrow = adapters_with(lora_target_modules=("qkv_proj",), max_lora_rank=20)
    assert narrow.spec.parts == ({"query", "key", "value"},) * 2
    with pytest.raises(InspanError, match="which --lora-target-modules leaves out"):
        narrow.read(str(tmp_path))
    with pytest.raises(InspanError, match="Use any of: down_proj, gate_proj"):
        adapters_with(lora_target_modules=("proj",))


def test_lora_modules_in_each_spelling():
    given = (
        "a=x=y",
        '{"name": "b", "path": "z", "base_model_name": "m"}',
        {"name": "c", "path": "z"},
    )
    assert lora_modules(Settings(model="", lora_modules=given)) == {"a": "x=y", "b": "z", "c": "z"}
    in_one = Settings(model="", lora_modules=(json.dumps(given),))
    assert list(lora_modules(in_one)) == ["a", "b", "c"]
    for bad in [("folder",), ("=x",), ('{"name": "a"}',), ("{",), ("a=x", "a=y")]:
        with pytest.raises(InspanError, match="--lora-modules"):
            lora_modules(Settings(model="", lora_modules=bad))


def test_the_digest_follows_one_value_and_the_scale(model, adapters_with, tmp_path):
    def digest():
        return adapters_with().read(str(tmp_path)).adapter.digest

    saved_adapter(model, tmp_path)
    first = digest()
    assert digest() == first
    change_config(tmp_path, lora_alpha=9)
    second = digest()
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    tensors = {name: torch.clone(tensor) for name, tensor in tensors.items()}
    tensors[max(tensors)][3, 3] += 1
    save_file(tensors, path)
    assert len({first, second, digest()}) == 3


def test_an_engine_keeps_what_it_has_opened_and_mistakes_no_other_file_for_it(
    model, adapters_with, tmp_path
):
    saved_adapter(model, tmp_path)
    adapter = adapters_with().read(str(tmp_path)).adapter
    own, as_sent = reopen_adapter(adapter), type(adapter)(adapter.digest, adapter.path)
    del adapter
    gc.collect()
    assert os.path.exists(own.path)
    change_config(tmp_path, lora_alpha=9)
    other = adapters_with().read(str(tmp_path)).adapter
    for path in (as_sent.path, other.path):
        request = Request(7, [1], 1, Sampling(), adapter=type(other)(as_sent.digest, path))
        held, (failed,) = AdapterFiles().hold([request])
        assert (held, failed.request_id, failed.fault.cause) == ([], 7, "model-not-found")

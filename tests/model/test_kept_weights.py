"""A later worker builds each block around the weights that an earlier one has left in the keeper.

`pytest --from-spares` checks the same through real spares, at twice the cost of every start.
"""

import copy

import pytest
import torch
import transformers

from inspan.core.settings import Settings
from inspan.front.model.served_model import spec_of_config
from inspan.kernels.suite import REFERENCE
from inspan.model import vision, weights
from inspan.model.decoder import BLOCKS, Decoder
from inspan.worker.loading.dummy import RandomWeights
from tests import vision_models
from tests.parity import (
    dense_families,
    test_gemma4,
    test_hybrid,
    test_indexed_latents,
    test_latent_families,
    test_nemotron_h,
)

# The gates stay in 16 bits, as in the published file, so a delta net has two matrices.
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8["modules_to_not_convert"] = [f"model.layers.{n}.linear_attn.in_proj_ba" for n in range(4)]
TEXT = {
    "gemma4_text": test_gemma4.KINDS["small"] | test_gemma4.EXPERTS | {"top_k_experts": 2},
    "deepseek_v3": test_latent_families.CONFIGS["deepseek_v3"],
    "glm_moe_dsa": test_indexed_latents.CONFIGS["glm_moe_dsa"],
    "nemotron_h": test_nemotron_h.SIZES | {"hybrid_override_pattern": "M*E-"},
    "qwen3_next": test_hybrid.EXPERTS
    | {"rope_parameters": {"rope_theta": 1e4}, "quantization_config": FP8},
}
WITH_TOWERS = ["gemma3", "gemma4", "idefics3", "mistral3", "qwen4_exp"]


class Memory:
    """With `earlier` tensors, it gives those back that `is_kept`, and new ones for the rest."""

    def __init__(self, earlier=(), is_kept=None):
        self.tensors, self._earlier, self._is_kept, self._filled = [], earlier, is_kept, set()

    def weight(self, shape, dtype, device):
        if self._earlier and self._is_kept(shape):
            tensor = self._earlier[len(self.tensors)].clone()
            self._filled.add(tensor.data_ptr())
        else:
            tensor = torch.zeros(shape, dtype=dtype)
        self.tensors.append(tensor)
        return tensor

    def is_filled(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._filled


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    configs = {name: vision_models.CONFIGS[name]() for name in WITH_TOWERS}
    configs["gpt2"] = dense_families.CONFIGS["gpt2"]()
    for name, values in TEXT.items():
        configs[name] = transformers.AutoConfig.for_model(name, **copy.deepcopy(values))
    found = {}
    for name, config in configs.items():
        config.save_pretrained(folder := tmp_path_factory.mktemp(name))
        found[name] = spec_of_config(Settings(model=str(folder)), folder)
    return found


def built(spec, memory):
    source = RandomWeights(None, spec, 0)
    own = weights.Weights(source, torch.float32, torch.device("cpu"), memory=memory)
    Decoder(spec, REFERENCE, own, 16, torch.float32)
    if spec.vision:
        vision.load_tower(spec, own, torch.float32)
    return memory.tensors


def test_every_block_and_tower_is_among_them(specs):
    layers = [layer for spec in specs.values() for layer in spec.layers]
    assert {type(block) for layer in layers for block in layer.blocks} == set(BLOCKS)
    assert {spec.vision.kind for spec in specs.values() if spec.vision} == set(vision._TOWERS)


@pytest.mark.parametrize("name", [*WITH_TOWERS, "gpt2", *TEXT])
def test_weights_are_the_same_whichever_were_kept(name, specs, monkeypatch):
    """A spare finds them all. After a deep sleep, only those in host memory are left."""
    monkeypatch.setattr(weights, "_LEAST_KEPT_VALUES", 1024)
    first = built(specs[name], Memory())
    for is_kept in (lambda _: True, lambda shape: shape[0] > 64, lambda shape: shape[0] <= 64):
        again = built(specs[name], Memory(first, is_kept))
        assert all(torch.equal(*pair) for pair in zip(first, again, strict=True))

"""The table that the rope kernel reads, against the one that transformers builds."""

from pathlib import Path

import pytest
import torch

from inspan.checkpoint.config import Config
from inspan.families import read_spec
from inspan.model.rotary import rotary_table

llama = pytest.importorskip("transformers.models.llama.modeling_llama")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn unrounded": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    "yarn amplitude": YARN | {"attention_factor": 1.5},
    "yarn mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
}


@pytest.mark.parametrize("head_size, theta", [(80, 1e4), (128, 5e5)])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_table_matches_transformers(scaling, head_size, theta):
    config = llama.LlamaConfig(
        head_dim=head_size,
        max_position_embeddings=32768,
        rope_parameters=SCALINGS[scaling] | {"rope_theta": theta},
    )
    rope = read_spec(Config(Path("config.json"), config.to_dict())).layers[0].mixer.rope
    table = rotary_table(rope, head_size, 2048, torch.device("cpu"))

    cos, sin = llama.LlamaRotaryEmbedding(config)(table, torch.arange(2048)[None])
    expected = torch.cat([cos[0, :, : head_size // 2], sin[0, :, : head_size // 2]], dim=1)
    # A frequency that differs in its last bit turns this far apart by the last position.
    torch.testing.assert_close(table, expected, atol=2e-4, rtol=0)

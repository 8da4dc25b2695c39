"""Specs against what transformers builds from the same config."""

import json

import pytest
import torch
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.spec import RopeSpec
from inspan.families import FAMILIES, read_spec

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def spec_of(folder, **values):
    return read_spec(Config(folder / "config.json", {"model_type": "llama", **SHAPE, **values}))


def reference_model(folder, values):
    """Built from a hand-written config, which is then replaced by the one transformers saves."""
    (folder / "config.json").write_text(json.dumps({**SHAPE, **values}))
    config = transformers.AutoConfig.from_pretrained(folder)
    config.save_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def weight_shapes(spec):
    """The checkpoint that a spec implies."""
    names, hidden = FAMILIES[spec.family].weight_names, spec.hidden_size
    shapes = {}
    for index, layer in enumerate(spec.layers):
        mixer, mlp = layer.mixer, layer.feed_forward
        queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
        parts = [
            ("embedding", (spec.vocab_size, hidden), False),
            ("query", (queries, hidden), mixer.qkv_bias),
            ("key", (keys, hidden), mixer.qkv_bias),
            ("value", (keys, hidden), mixer.qkv_bias),
            ("attention_output", (hidden, queries), mixer.output_bias),
            ("gate", (mlp.width, hidden), mlp.bias),
            ("up", (mlp.width, hidden), mlp.bias),
            ("down", (hidden, mlp.width), mlp.bias),
            *[(n, (hidden,), False) for n in ("mixer_norm", "feed_forward_norm", "final_norm")],
        ]
        if mixer.qk_norm:
            parts += [(norm, (mixer.head_size,), False) for norm in ("query_norm", "key_norm")]
        if not spec.tied_embeddings:
            parts.append(("head", (spec.vocab_size, hidden), False))
        for part, shape, has_bias in parts:
            name = names[part].format(layer=index)
            shapes[f"{name}.weight"] = shape
            if has_bias:
                shapes[f"{name}.bias"] = shape[:1]
    return shapes


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "num_key_value_heads": None, "tie_word_embeddings": True},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 16},
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"model_type": "qwen2", "torch_dtype": "bfloat16", "rms_norm_eps": 1e-5},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
        {"model_type": "qwen3"},
        {"model_type": "qwen3", "attention_bias": True, "head_dim": 32, "rope_scaling": YARN},
    ],
    ids=lambda values: "-".join([values["model_type"], *list(values)[1:]]),
)
def test_a_spec_describes_the_model_that_transformers_builds(tmp_path, values):
    model = reference_model(tmp_path, values)
    spec = read_spec(Config.of_model(tmp_path))
    assert spec == spec_of(tmp_path, **values)
    assert weight_shapes(spec) == {name: p.shape for name, p in model.named_parameters()}
    assert FAMILIES[spec.family].architecture == type(model).__name__
    assert spec.norm_eps == model.config.rms_norm_eps
    assert spec.max_length == model.config.max_position_embeddings
    assert getattr(torch, spec.dtype) == model.dtype
    rope, expected = spec.layers[0].mixer.rope, model.config.rope_parameters
    assert (rope.theta, rope.scaling) == (expected["rope_theta"], expected["rope_type"])
    assert rope.factor == expected.get("factor", 1.0)


@pytest.mark.parametrize(
    "extra", [{}, {"attention_factor": 1.5}, {"mscale": 1.0, "mscale_all_dim": 0.5}]
)
def test_yarn_has_the_amplitude_that_transformers_gives_it(tmp_path, extra):
    model = reference_model(tmp_path, {"model_type": "llama", "rope_scaling": YARN | extra})
    rope = read_spec(Config.of_model(tmp_path)).layers[0].mixer.rope
    assert rope.amplitude == pytest.approx(model.model.rotary_emb.attention_scaling)


def test_llama3_rope_keeps_its_ramp(tmp_path):
    rope = spec_of(tmp_path, rope_scaling=LLAMA3_ROPE).layers[0].mixer.rope
    assert rope == RopeSpec(10000.0, "llama3", 8.0, 512, slow_turns=1.0, fast_turns=4.0)


def test_yarn_lengthens_a_config_that_kept_its_old_length(tmp_path):
    assert spec_of(tmp_path, rope_scaling=YARN, max_position_embeddings=512).max_length == 2048


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model_type": "bloom"}, "unsupported.*architecture bloom"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported.*Classification"),
        ({"hidden_act": "gelu"}, "unsupported.*gelu"),
        ({"head_dim": 512}, "unsupported.*size 512"),
        ({"head_dim": 7}, "unsupported.*size 7"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "unsupported.*sliding"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "unsupported.*sliding"),
        ({"partial_rotary_factor": 0.5}, "unsupported.*part of each head"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "unsupported.*dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "damaged.*'factor'"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 0.5}}, "damaged.*high_freq_factor"),
        ({"num_key_value_heads": 4}, "damaged.*unevenly"),
        ({"hidden_size": None}, "damaged.*'hidden_size'"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, values, words):
    with pytest.raises(InspanError, match=words):
        spec_of(tmp_path, **values)

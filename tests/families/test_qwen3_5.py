"""Qwen3.5's published configs, and what is refused."""

from pathlib import Path

import pytest
import transformers

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, GatedMlpSpec, RopeSpec
from inspan.families import qwen3_5, read_spec
from tests.families.published import FOUR_LAYERS, QWEN3_NEXT, QWEN_9B, QWEN_35B_A3B


def spec_of(values):
    return read_spec(Config(Path("config.json"), values))


@pytest.mark.parametrize(
    "text, kv_heads, feed_forward",
    [
        (QWEN_9B, 4, GatedMlpSpec(12288)),
        (QWEN_35B_A3B, 2, ExpertsSpec(256, 8, 512, renormalise=True, shared_width=512)),
    ],
)
def test_published_configs(text, kv_heads, feed_forward):
    model_type = text["model_type"].removesuffix("_text")
    spec = spec_of({"model_type": model_type, "text_config": text, "vision_config": {"depth": 27}})
    rope = RopeSpec(1e7, share=0.25, axis_pairs=(11, 11, 10))
    attention = AttentionSpec(16, kv_heads, 256, rope, qk_norm=True, output_gate=True)
    four = [DeltaNetSpec(16, 32, 128, 128, 4)] * 3 + [attention]
    assert [layer.mixer for layer in spec.layers] == four * (text["num_hidden_layers"] // 4)
    assert {layer.feed_forward for layer in spec.layers} == {feed_forward}
    assert (spec.max_length, spec.dtype, spec.tied_embeddings) == (262144, "bfloat16", False)
    assert spec.vision
    assert spec_of(text).layers == spec.layers


def test_qwen3_next_has_a_head_that_its_config_does_not_mention():
    spec = spec_of(QWEN3_NEXT)
    net = DeltaNetSpec(16, 32, 128, 128, 4, fused_inputs=True, fused_gates=True)
    assert [layer.mixer == net for layer in spec.layers] == [True, True, True, False] * 12
    assert spec.mtp_layer == spec.layers[3]
    assert (spec.mtp_layer.mixer.rope.theta, spec.mtp_layer.mixer.rope.share) == (1e7, 0.25)
    with pytest.raises(InspanError, match="layers without experts"):
        spec_of(QWEN3_NEXT | {"decoder_sparse_step": 2})


def test_a_sparse_config_gets_transformers_defaults():
    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    kept = "model_type", "num_attention_heads", "num_key_value_heads", *sizes
    sparse = {key: QWEN_9B[key] for key in kept}
    assert spec_of(sparse) == spec_of(transformers.AutoConfig.for_model(**sparse).to_dict())


@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"attn_output_gate": False}, "attn_output_gate set to false"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved set to false"),
        ({"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved set to false"),
        ({"output_gate_type": "sigmoid"}, "output gate 'sigmoid'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"linear_num_value_heads": 24}, "unevenly among 24 value heads"),
        ({"linear_value_head_dim": 256}, "heads of size 256"),
        ({"linear_conv_kernel_dim": 100}, "over 100 tokens"),
        ({"layer_types": FOUR_LAYERS}, "4 layer_types for 40 layers"),
        ({"layer_types": ["mamba"] * 40}, "'mamba' in layer_types"),
        ({"norm_topk_prob": False}, "norm_topk_prob set to false"),
        ({"mlp_only_layers": [0]}, "layers without experts"),
    ],
)
def test_what_would_run_wrongly_is_refused(changes, complaint):
    with pytest.raises(InspanError, match=complaint):
        spec_of(QWEN_35B_A3B | changes)


@pytest.mark.parametrize(
    "text, tower",
    [
        ("model.language_model.", "model."),
        ("model.language_model.", "model.language_model."),
        ("model.language_model.language_model.language_model.", "model.language_model."),
    ],
)
def test_the_prefixes_that_releases_of_transformers_save(text, tower):
    stored = {f"{text}norm.weight": 1, f"{tower}visual.pos_embed.weight": 2}
    assert qwen3_5.arrange(stored) == {"model.norm.weight": 1, "vision.pos_embed.weight": 2}

"""What the front makes of a checkpoint's files, and what it refuses."""

import pytest

from inspan import InspanError
from inspan.cli.doctor.model import check_model
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes
from inspan.front.model.adapters import Adapters
from inspan.front.model.served_model import open_model
from tests.pooling.checkpoints import (
    PAIR_TEMPLATE,
    SIZES,
    write_json,
    write_modules,
    write_tokenizer,
)

BERT = SIZES | {"model_type": "bert", "architectures": ["BertModel"]}
QWEN = SIZES | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
MEAN = "Pooling", {"pooling_mode_mean_tokens": True}
ORIGINAL_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture
def spec_of(tmp_path):
    def spec_of(config, notes=None, **settings):
        write_json(tmp_path / "config.json", config)
        write_tokenizer(tmp_path)
        settings = Settings(model=str(tmp_path), load_format="dummy", **settings)
        return open_model(settings, (notes if notes is not None else []).append).spec

    return spec_of


@pytest.mark.parametrize(
    "modules, files, named",
    [
        ([MEAN, ("LayerNorm", {"dimension": 48})], {}, "module LayerNorm"),
        ([MEAN, ("Normalize", None), ("Dense", {"out_features": 4})], {}, "module Dense"),
        ([MEAN, ("Dense", {"out_features": 4, "use_residual": True})], {}, "use_residual"),
        ([MEAN, ("Dense", {"activation_function": "mine.Tanh"})], {}, "mine.Tanh"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode"),
        ([MEAN], {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ([MEAN], {"transformer": {"query_length": 32}}, "query_length"),
        ([MEAN], {"transformer": {"processing_kwargs": {"text": {"max_length": 9}}}}, "max_length"),
        ([MEAN], {"default_prompt_name": "lost"}, "no prompt 'lost'"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, spec_of, modules, files, named):
    write_modules(tmp_path, *modules, **files)
    with pytest.raises(InspanError, match=named):
        spec_of(BERT)


@pytest.mark.parametrize(
    "config, settings, named",
    [
        (BERT | {"position_embedding_type": "alibi"}, {}, "alibi"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, "TokenClassification"),
        (BERT | {"auto_map": {"AutoModel": "mine.Model"}}, {}, "auto_map"),
        (QWEN | {"is_causal": False}, {"runner": "pooling"}, "is_causal"),
        (BERT, {"tensor_parallel_size": 2}, "--data-parallel-size"),
        (BERT, {"runner": "generate"}, "cannot generate"),
        (BERT, {"pooler_config": {"pooling_type": "ALL"}}, "CLS or MEAN or LAST"),
        (QWEN, {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}}, "Use LAST"),
        (BERT, {"pooler_config": {"max_embed_len": 9}}, "max_embed_len"),
        (BERT, {"pooler_config": {"normalize": "false"}}, "no boolean"),
        (RERANKER, {"task": "embed"}, "is a reranker"),
        (RERANKER, {"chat_template": "{{ messages[0].content }}"}, "none that shows them"),
    ],
)
def test_other_refusals(spec_of, config, settings, named):
    with pytest.raises(InspanError, match=named):
        spec_of(config, **settings)


def test_pooler_config_wins_over_the_checkpoint(spec_of):
    given = {"pooling_type": "CLS", "normalize": True, "softmax": False, "dimensions": None}
    head = spec_of(BERT, pooler_config=given).pooling
    assert (head.modes, head.activation) == (("cls",), "normalise")
    assert spec_of(RERANKER, pooler_config=given).pooling.activation == "identity"
    assert spec_of(QWEN, notes := [], pooler_config=given).pooling is None
    assert any("--pooler-config is not needed" in note for note in notes)


def test_adapters_are_refused(spec_of):
    with pytest.raises(InspanError, match="only to models that generate text"):
        Adapters(Settings(model="m", enable_lora=True), spec_of(QWEN, runner="pooling"))


def test_a_module_cannot_lie_outside_the_checkpoint(tmp_path, spec_of):
    write_json(tmp_path / "modules.json", [{"type": "Dense", "path": "../other"}])
    with pytest.raises(InspanError, match="no folder beside it"):
        spec_of(BERT)


def test_the_checkpoint_decides_the_task_unless_a_flag_does(tmp_path, spec_of):
    assert spec_of(QWEN).pooling is None
    assert spec_of(QWEN, runner="pooling").pooling.modes == ("lasttoken",)
    write_modules(tmp_path, MEAN)
    assert spec_of(QWEN, runner="generate").pooling is None
    with pytest.raises(InspanError, match="a decoder with mean pooling"):
        spec_of(QWEN)


def test_the_length_is_that_of_sentence_transformers_unless_more_is_asked(tmp_path, spec_of):
    write_modules(tmp_path, MEAN, transformer={"max_seq_length": 40})
    assert spec_of(BERT).default_length == 40
    assert spec_of(BERT, max_model_len=80).max_length == 96


@pytest.mark.parametrize(
    "keys, activation",
    [
        ({}, "sigmoid"),
        ({"num_labels": 3}, "softmax"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "identity"),
    ],
)
def test_the_scores_activation(spec_of, keys, activation):
    assert spec_of(RERANKER | keys).pooling.activation == activation


def test_vllms_overrides_make_a_reranker_of_a_language_model(spec_of):
    head = spec_of(QWEN, notes := [], hf_overrides=ORIGINAL_RERANKER).pooling
    assert (head.answers, head.activation, head.text.uses_template) == ((4, 5), "sigmoid", False)
    assert any("no template for a pair" in note for note in notes)
    head = spec_of(QWEN, hf_overrides=ORIGINAL_RERANKER, chat_template=PAIR_TEMPLATE).pooling
    assert head.text.uses_template


def test_doctor_says_that_an_encoder_runs(tmp_path, spec_of):
    spec_of(BERT)
    assert check_model(str(tmp_path), Notes()).runs == "native"

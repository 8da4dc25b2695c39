"""Which implementation a model gets, and what is refused before transformers is started."""

import importlib.metadata
import json

import pytest

from inspan.core.errors import InspanError
from inspan.core.settings import Settings
from inspan.front.model import fallback
from inspan.front.model.served_model import open_model


def open_config(folder, changes=(), **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": "phi3", **dict(changes)}))
    return open_model(Settings(model=str(folder), load_format="dummy", **settings), print)


@pytest.mark.parametrize(
    "changes, settings, reason",
    [
        ({}, {"model_impl": "vllm"}, "does not run the architecture phi3.\nFix: Use one of"),
        ({}, {"tensor_parallel_size": 2}, "phi3.*--tensor-parallel-size needs a built-in"),
        ({}, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size needs a built-in"),
        ({}, {"quantization": "fp8"}, "--quantization needs a built-in"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "is quantised"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, {}, "is quantised"),
        ({"vision_config": {"depth": 1}}, {}, "images need.*\nFix: Pass --language-model-only"),
        (
            {"model_type": "llama"},
            {"model_impl": "transformers", "tensor_parallel_size": 2},
            "--model-impl is transformers.*--tensor-parallel-size",
        ),
    ],
)
def test_refusals(changes, settings, reason, tmp_path):
    with pytest.raises(InspanError, match=f"model-unsupported.*{reason}"):
        open_config(tmp_path, changes, **settings)


def test_without_transformers_the_extra_is_named(tmp_path, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    with pytest.raises(InspanError, match=r"pip install '\.\[transformers\]'"):
        open_config(tmp_path)


def test_the_wait_for_transformers_has_a_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "_SURVEY_SECONDS", 0.05)
    with pytest.raises(InspanError, match=r"worker-stalled.*waited 0\.05 s for transformers"):
        open_config(tmp_path)

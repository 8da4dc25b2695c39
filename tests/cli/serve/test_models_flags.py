"""Several models, on the command line and in a file."""

import shlex

import pytest

from inspan import InspanError
from inspan.cli import serve
from inspan.cli.parser import Parser

CONFIG = """\
max-model-len: 4k
gpu-memory-utilization: 0.8
idle-unload: 60
models:
  - model: org/large
    served-model-name: [chat, "*"]
    max-model-len: 32k
    reasoning-parser: qwen3
  - model: org/small
    gpu-memory-utilization: 0.1
    spec-method: ngram
  - 1.10
"""


@pytest.fixture
def configure(tmp_path):
    def configure(line, config=CONFIG):
        (tmp_path / "c.yaml").write_text(config)
        parser = Parser(prog="inspan serve")
        serve.add_arguments(parser)
        words = shlex.split(line.replace("FILE", str(tmp_path / "c.yaml")))
        return serve.configure_each(serve.read_flags(parser.parse(words)))

    return configure


def test_flags_are_for_all_and_names_go_in_order(configure):
    models = configure("a b --seed 3 --served-model-name x y '*'")
    facts = [(s.model, s.seed, o.model_names, o.takes_any_name) for s, o in models]
    assert facts == [("a", 3, ("x",), True), ("b", 3, ("y",), False)]


def test_an_entry_wins_over_the_file_and_the_command_line_over_both(configure):
    settings, options = zip(*configure("--config FILE"), strict=True)
    assert [one.max_model_len for one in settings] == [32000, 4000, 4000]
    assert [one.model_names for one in options] == [("chat",), ("org/small",), ("1.10",)]
    assert [one.reasoning_parser for one in options] == ["qwen3", None, None]
    assert [bool(one.speculative_config) for one in settings] == [False, True, False]
    assert {one.max_model_len for one, _ in configure("--config FILE --max-model-len 9")} == {9}


def test_a_share_outside_the_list_is_for_all_together(configure):
    models = configure("--config FILE --gpu-memory-utilization 0.7")
    assert [settings.gpu_memory_utilization for settings, _ in models] == [None, 0.1, None]
    assert models[0][1].gpu_share_of_all == 0.7


def test_the_command_line_picks_from_the_list(configure):
    ((settings, options),) = configure("org/large --config FILE")
    assert (settings.max_model_len, settings.gpu_memory_utilization) == (32000, 0.8)
    assert options.model_names == ("chat",)


@pytest.mark.parametrize(
    ("line", "config", "words"),
    [
        ("a a", "", "Two models are called 'a'"),
        ("a b --lora-modules x=y", "", "Two models are called 'x'"),
        ("a b --served-model-name x", "", "There are 2 models"),
        ("a b --gpu-memory-utilization 2", "", "cannot be 2.0"),
        ("a b --idle-unload 0", "", "--idle-unload cannot be"),
        ("a b --model a", "", "they differ"),
        ("--config FILE", CONFIG + "  - {model: d, served-model-name: '*'}", "called '*'"),
        ("--config FILE", CONFIG + "  - {model: d, port: 1}", "line 13: port is a flag of the"),
        ("--config FILE", CONFIG + "  - {model: d, sead: 1}", "line 13: There is no flag --sead"),
        ("--config FILE", CONFIG + "  - {seed: 1}", "line 13: this entry names no model"),
        ("--config FILE", CONFIG + "  - {model: d, grpc: true}", "--grpc is not supported"),
        ("--config FILE", CONFIG + "model: d", "both `model` and `models`"),
        ("--config FILE", "models: a", "not a list"),
        ("--config FILE", "models: []", "No model is named"),
    ],
)
def test_a_mistake(configure, line, config, words):
    with pytest.raises(InspanError) as raised:
        configure(line, config)
    assert raised.value.cause == "bad-setting" and words in str(raised.value)

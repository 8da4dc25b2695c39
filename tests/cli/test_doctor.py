import json
import shlex
import subprocess

import msgspec
import pytest
import torch

from inspan.cli.doctor.model import ModelFacts, check_fit, check_model
from inspan.diagnosis.checks.notes import Notes
from tests.diagnosis.machines import GIB, SAMPLES, causes
from tests.loading.writers import save
from tests.serving import INSPAN, START_SECONDS, environment, write_tiny_model

TOKEN = "hf_" + "a1B2" * 8
OLD_TORCH = """
import types
__version__ = "2.4.1+cpu"
version = types.SimpleNamespace(hip=None, cuda=None)
Tensor = device = None
"""


def run(*arguments, **env):
    return subprocess.run(
        [*INSPAN, "doctor", *map(str, arguments)],
        env=environment(HF_HUB_OFFLINE="1", **env),
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
    )


def probes_of(report):
    return {probe["name"]: probe["result"] for probe in report["nodes"][0]["probes"]}


def test_a_healthy_machine_with_no_gpu_has_no_finding_and_is_left_as_it_was(tmp_path):
    home, page = tmp_path / "home", tmp_path / "report.md"
    home.mkdir()
    model = tmp_path / "model"
    model.mkdir()
    save(write_tiny_model(model), {"lm_head.weight": torch.zeros(4, 4)})
    result = run(
        model,
        *("--json", "--library", SAMPLES / "compressed.bin", "--report", page),
        HOME=str(home),
        TMPDIR=str(home),
        XDG_CACHE_HOME=str(home),
        CUDA_VISIBLE_DEVICES="-1",
        HF_TOKEN=TOKEN,
        NCCL_NOTE="<b>|`x`",
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["findings"]) == (0, [])
    assert report["model"]["runs"] == "native"
    assert report["model"]["weights"] == (model / "model.safetensors").stat().st_size
    assert report["model"]["fits"] is (None if report["nodes"][0]["cards"] else True)
    if report["model"]["fits"]:
        assert shlex.split(report["model"]["command"]) == ["inspan", "serve", str(model)]
        assert f"To serve it:\n  {report['model']['command']}" in page.read_text()
    assert report["libraries"][-1]["targets"] == ["gfx1030", "gfx1100", "gfx1201"]
    assert probes_of(report) == {"tensor": "passed", "matrix product": "passed"}
    assert any("transports" in what for what in report["unchecked"])
    assert list(home.iterdir()) == []
    assert TOKEN not in page.read_text() + result.stdout
    assert "`HF_TOKEN=[removed]`<br>`NCCL_NOTE=<b>\\|'x'`" in page.read_text()


@pytest.mark.parametrize(
    ("source", "cause", "mention"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "missing-module", "2.9"),
        ("raise ImportError('libtorch.so: undefined symbol: iJIT')", "version-skew", "iJIT"),
        ("import os; os.kill(os.getpid(), 9)", "worker-died", "signal 9"),
        (OLD_TORCH, "version-skew", "2.4.1+cpu is too old"),
    ],
    ids=["missing", "broken", "crashing", "old"],
)
def test_a_torch_that_will_not_do(tmp_path, source, cause, mention):
    (tmp_path / "torch.py").write_text(source)
    result = run("--no-probes", PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="-1")
    assert result.returncode == 1
    assert f"[{cause}]" in result.stdout
    assert mention in " ".join(result.stdout.split())
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.parametrize("flag", ["--library", "--report"])
def test_a_path_that_does_not_exist_is_bad_usage(tmp_path, flag):
    result = run(flag, tmp_path / "gone" / "file")
    assert result.returncode == 2
    assert flag in result.stderr


def test_a_models_damaged_file_is_named(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").write_text("version https://git-lfs/1\n")
    notes = Notes()
    check_model(str(tmp_path), notes)
    check_model(str(tmp_path / "gone"), notes)
    assert causes(notes.findings) == ["model-damaged", "model-not-found"]


@pytest.mark.parametrize(("weights", "faults", "advice"), [(20, 0, 0), (40, 0, 1), (50, 1, 0)])
def test_weights_against_two_cards(weights, faults, advice):
    notes = Notes()
    assert check_fit(weights * GIB, [24 * GIB] * 2, [8 * GIB], notes) == (not faults)
    assert (len(notes.findings), len(notes.advice)) == (faults, advice)


@pytest.mark.parametrize(("weights", "faults", "advice"), [(18, 0, 0), (61, 0, 1), (72, 1, 0)])
def test_weights_against_a_card_and_what_its_host_can_pin(weights, faults, advice):
    notes = Notes()
    assert check_fit(weights * GIB, [24 * GIB], [], notes, pinnable=52 * GIB) == (not faults)
    assert (len(notes.findings), len(notes.advice)) == (faults, advice)


def test_weights_against_a_host_without_cards():
    notes = Notes()
    assert check_fit(20 * GIB, [], [23 * GIB], notes)
    assert check_fit(20 * GIB, [], [], notes) is None
    assert not notes.findings
    assert check_fit(25 * GIB, [], [23 * GIB], notes) is False
    assert causes(notes.findings) == ["host-out-of-memory"]


def test_how_a_model_runs_is_told_from_its_config_alone(tmp_path):
    write_tiny_model(tmp_path)
    assert check_model(str(tmp_path), Notes()) == ModelFacts("native")
    config = json.loads((tmp_path / "config.json").read_text())
    other = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config | other))
    facts = check_model(str(tmp_path), Notes())
    assert msgspec.to_builtins(facts)["runs"] == "transformers"  # as --json writes it
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert check_model(str(tmp_path), Notes()) == ModelFacts(None)


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() and torch.version.cuda), reason="needs NVIDIA")
def test_a_healthy_nvidia_machine():
    result = run("--json")
    print(result.stdout, result.stderr)
    report = json.loads(result.stdout)
    (node,) = report["nodes"]
    assert (result.returncode, report["findings"]) == (0, [])

    target = "sm_{}{}".format(*torch.cuda.get_device_capability(0))
    assert (node["gpus"][0]["name"], node["gpus"][0]["target"]) == (
        torch.cuda.get_device_name(0),
        target,
    )
    assert target in [card["target"] for card in node["cards"]]
    assert node["versions"]["torch"] == torch.__version__
    assert {"cuda", "nccl", "triton"} <= node["versions"].keys()
    for name in ("tensor", "matrix product", "Triton kernel"):
        assert probes_of(report)[name] == "passed"

    targets = {library["name"]: set(library["targets"]) for library in report["libraries"]}
    built_for = {arch.rstrip("af") for arch in torch.cuda.get_arch_list() if "sm_" in arch}
    assert built_for <= targets["torch"]

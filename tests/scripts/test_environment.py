"""Real virtual environments that hold make-believe packages. Only pip's part is replaced."""

import sys
import venv
from pathlib import Path

import environment
import pytest
from environment import PROJECT, prepare, survey
from torch_choice import SetupError


def make_python(folder, *modules):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    for module in modules:
        add_module(python, module)
    return python


def add_module(python, name):
    package = Path(survey(python).own_packages) / name
    package.mkdir()
    (package / "__init__.py").touch()
    return package


def add_distribution(python, name, version, module):
    package = add_module(python, module)
    record = package.with_name(f"{name}-{version}.dist-info")
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "top_level.txt").write_text(module)
    return package


def add_torch(python, version, hip=None, cuda=None):
    package = add_distribution(python, "torch", version, "torch")
    (package / "version.py").write_text(f"hip = {hip!r}\ncuda = {cuda!r}\n")
    return str(package.parent)


@pytest.fixture
def installs(monkeypatch):
    calls = []

    def install(python, *requirements):
        calls.append(list(requirements))
        if survey(python).torch is None:
            add_torch(python, "2.13.0+cpu")

    monkeypatch.setattr(environment, "install", install)
    return calls


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
def test_a_bare_machine_gets_torch_and_for_tests_triton(tmp_path, installs):
    prepare(tmp_path / "new", make_python(tmp_path / "system"), vendor=None, for_tests=True)
    assert installs == [
        ["torch==2.13.0"],
        ["torch==2.13.0+cpu", "--editable", f"{PROJECT}[test]", "triton==3.6.0"],
    ]
    assert "pip" in survey(tmp_path / "new/bin/python").modules


def test_the_torch_and_triton_of_an_active_environment_are_borrowed(tmp_path, installs):
    active = make_python(tmp_path / "active")
    add_distribution(active, "triton_rocm", "3.5.1", "triton")
    folder = add_torch(active, "2.9.1+rocm6.4", hip="6.4")
    python = make_python(tmp_path / "ours", "pip")
    prepare(tmp_path / "ours", active, vendor="amd", for_tests=True)
    assert installs == [
        ["torch==2.9.1+rocm6.4", "triton_rocm==3.5.1", "--editable", f"{PROJECT}[test]"]
    ]
    assert (survey(python).torch.build, survey(python).torch.folder) == ("rocm", folder)


def test_our_own_torch_is_kept_and_serving_needs_no_triton(tmp_path, installs, capsys):
    add_torch(make_python(tmp_path / "ours", "pip"), "2.10.0+cpu")
    prepare(tmp_path / "ours", make_python(tmp_path / "system"), vendor="amd", for_tests=False)
    assert installs == [["torch==2.10.0+cpu", "--editable", str(PROJECT)]]
    assert "cannot use this machine's GPU" in capsys.readouterr().out


@pytest.mark.parametrize("has_cuda_build", [False, True])
def test_an_amd_machine_is_stopped_before_anything_is_made(tmp_path, installs, has_cuda_build):
    system = make_python(tmp_path / "system")
    if has_cuda_build:
        add_torch(system, "2.13.0", cuda="13.0")
    with pytest.raises(SetupError, match="ROCm build"):
        prepare(tmp_path / "new", system, vendor="amd", for_tests=True)
    assert installs == []
    assert not (tmp_path / "new").exists()

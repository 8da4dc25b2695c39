"""Building, caching and falling back. Each start is a new process, as a library loads only once."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from inspan.kernels.choice import choose_kernels
from inspan.kernels.cpu import compiler as compiling
from inspan.kernels.cpu.compiler import Compiler
from inspan.kernels.suite import REFERENCE

_LOAD = """
from inspan.kernels.cpu.build_cache import load_or_build
from inspan.kernels.cpu.compiler import Compiler
assert load_or_build(Compiler.find()).product
"""
_WITH_SOURCES = """
import pathlib
from inspan.kernels.cpu import compiler
compiler.SOURCES = pathlib.Path({folder!r})
"""
_IMPATIENTLY = """
from inspan.kernels.cpu import build_cache
build_cache._TURN_SECONDS = 0.2
"""
_CHOOSE = """
import json, torch
from inspan.kernels.choice import choose_kernels
notices = []
kernels = choose_kernels(torch.device("cpu"), notices.append)
total = kernels.fused_product(torch.ones(1, 5), torch.ones(1, 5).bfloat16(), None).item()
print(json.dumps([kernels.name, notices, total, torch.get_num_threads()]))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    yield tmp_path / "cache"
    torch.set_num_threads(threads)


@pytest.fixture
def use_script(tmp_path, monkeypatch):
    """Makes a shell script the compiler."""

    def use(body):
        (tmp_path / "cc.sh").write_text(body)
        monkeypatch.setenv("CC", shlex.join(["sh", str(tmp_path / "cc.sh")]))

    return use


@pytest.fixture
def builds(compiler, use_script, tmp_path):
    """Counts the builds, which skip optimising to save time."""
    log = tmp_path / "builds"
    log.touch()
    count = f'case "$*" in *-shared*) echo >> {shlex.quote(str(log))};; esac'
    use_script(f'{count}\nexec {compiler} "$@" -O0')
    return lambda: len(log.read_text())


@pytest.fixture
def load_tiny(tmp_path):
    """Like _LOAD, for a library that builds at once."""
    (tmp_path / "product.c").write_text("int product(void) { return 1; }")
    return _WITH_SOURCES.format(folder=str(tmp_path)) + _LOAD


def start(script=_LOAD):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)


def finish(process):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0
    return output


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_starts_at_the_same_moment_build_one_file_that_the_next_reuses(builds, cache):
    for process in [start(), start()]:
        finish(process)
    assert len(files_in(cache)) == 1
    finish(start())
    assert builds() == 1


def test_a_start_that_is_stuck_in_its_build_does_not_stop_another(builds, cache, load_tiny):
    finish(start(load_tiny))
    (library,) = files_in(cache)
    library.unlink()
    lock = os.open(library.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        finish(start(_IMPATIENTLY + load_tiny))
    finally:
        os.close(lock)
    assert builds() == 2


def test_a_damaged_file_is_built_again(builds, cache, load_tiny):
    finish(start(load_tiny))
    (library,) = files_in(cache)
    whole = library.read_bytes()
    damages = [b"", whole[: len(whole) // 2], whole[:9000] + b"damage" + whole[9006:]]
    for earlier, damaged in enumerate(damages, start=1):
        library.write_bytes(damaged)
        finish(start(load_tiny))
        assert builds() == earlier + 1
        assert library.read_bytes() != damaged


def test_c_kernels_serve_even_if_the_cache_cannot_be_written(builds, cache):
    cache.write_text("a file in the folder's place stops even root")
    assert json.loads(finish(start(_CHOOSE))) == ["c", [], 5, 1]


def test_other_flags_or_sources_get_another_file(compiler, tmp_path, monkeypatch):
    sources = shutil.copytree(compiling.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(compiling, "SOURCES", sources)
    names = [Compiler.find().fingerprint(), Compiler.find().fingerprint()]
    with (sources / "vector.h").open("a") as header:
        header.write("\n")
    names.append(Compiler.find().fingerprint())
    monkeypatch.setenv("CC", f"{compiler} -g")
    names.append(Compiler.find().fingerprint())
    assert names[0] == names[1] and len(set(names)) == 3


def fallback_notice():
    notices = []
    assert choose_kernels(torch.device("cpu"), notices.append) is REFERENCE
    (notice,) = notices
    assert "\n" not in notice and "Install gcc or clang" in notice
    return notice


def test_pytorch_serves_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "cc cannot be run" in fallback_notice()


def test_pytorch_serves_if_cc_is_not_a_command(monkeypatch):
    monkeypatch.setenv("CC", "'gcc")
    assert "CC cannot be read" in fallback_notice()


def test_pytorch_serves_if_the_build_fails(use_script):
    use_script("printf 'In file a.c:\\nfatal error: no math.h\\nThe end.\\n' >&2; exit 1")
    assert "fatal error: no math.h" in fallback_notice()


def test_pytorch_serves_if_the_library_does_not_load(use_script, cache):
    use_script('while [ $# -gt 1 ]; do [ "$1" = -o ] && echo rubbish > "$2"; shift; done; exit 0')
    assert "cannot be written or loaded" in fallback_notice()


def test_pytorch_serves_if_the_compiler_hangs(use_script, monkeypatch):
    use_script("sleep 600")
    monkeypatch.setattr(compiling, "_DEADLINE_SECONDS", 0.2)
    assert "took more than 0.2 s" in fallback_notice()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_pytorch_keeps_to_the_cores_that_it_may_use(monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    fallback_notice()
    assert torch.get_num_threads() == 1

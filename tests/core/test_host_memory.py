from types import SimpleNamespace

import psutil
import pytest

from inspan.core.host_memory import host_memory


def version_2(group, limit, **more):
    files = {"memory.max": limit, "memory.stat": "anon 10\nfile 300\nshmem 5"} | more
    return {f"{group}/{name}": text for name, text in files.items()}


def version_1(group, limit):
    stat = "rss 1\nshmem 1\ntotal_cache 300\ntotal_rss 10\ntotal_shmem 5"
    return {f"{group}/memory.limit_in_bytes": limit, f"{group}/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, (800, 1000)),
        ("0::/", version_2(".", "max"), (800, 1000)),
        ("0::/", version_2(".", 400), (385, 400)),
        ("0::/system.slice/llm.service", version_2("system.slice/llm.service", 400), (385, 400)),
        ("0::/pod/app", version_2("pod", 400) | version_2("pod/app", "max"), (385, 400)),
        ("0::/app", version_2("app", 400, **{"memory.high": 12}), (0, 12)),
        ("4:memory:/docker/unseen\n0::/", version_1("memory", 400), (385, 400)),
        ("4:memory:/", version_1("memory", 2**63 - 4096), (800, 1000)),
    ],
)
def test_the_tightest_limit_above_the_process_counts(
    tmp_path, monkeypatch, membership, files, expected
):
    host = SimpleNamespace(available=800, total=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == expected

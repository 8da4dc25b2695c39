import contextlib
import threading
import time

import psutil
import pytest
import torch

from inspan.kernels.cpu.cores import cpu_quota


def test_each_task_runs_exactly_once_in_thousands_of_short_loops(kernels):
    x, weight, total = torch.ones(1, 256), torch.ones(400, 256), torch.zeros(1, 400)
    for loop in range(5000):
        kernels.fused_product(x, weight, None, add_to=total)
        if loop % 500 == 0:
            time.sleep(0.005)  # long enough for the helpers to fall asleep
    assert total.unique().tolist() == [5000 * 256]


def busy_threads():
    busy = set()
    for thread in psutil.Process().threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                busy.add(thread.id)
    return busy


@pytest.mark.skipif(not psutil.LINUX, reason="reads the threads' states from /proc")
def test_idle_helpers_go_to_sleep(kernels):
    kernels.fused_product(torch.ones(64, 256), torch.ones(400, 256), None)
    deadline = time.monotonic() + 60
    while busy := busy_threads() - {threading.get_native_id()}:
        assert time.monotonic() < deadline, busy
        time.sleep(0.01)


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/", {}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "150000 50000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/unseen\n0::/", version_1("cpu", "400000"), 4),
        ("1:cpu:/job", version_1("cpu", "-1") | version_1("cpu/job", "200000"), 2),
        ("3:cpuset:/job\n1:cpu:/", version_1("cpu", "-1") | version_1("cpu/job", "200000"), None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None

import json
import subprocess
import sys

from tests.recovery.support import STALL_SECONDS
from tests.serving import write_tiny_model


def test_a_short_soak_loses_nothing(tmp_path, pytestconfig):
    flags = f"--load-format dummy --max-model-len 512 --stall-timeout {STALL_SECONDS}".split()
    command = [sys.executable, "benchmarks/soak.py", "--requests", "200", "--faults", "3"]
    soak = subprocess.run(
        [*command, write_tiny_model(tmp_path), *flags],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
    report = json.loads(soak.stdout)
    assert report["right"] + report["disconnected"] == 200 and report["restarts"] >= 3

import json
import subprocess
import sys


def test_a_short_soak_loses_nothing(pytestconfig):
    flags = "--requests 200 --faults 4 --seed 3 --forked --random benchmarks/shapes/tiny"
    soak = subprocess.run(
        [sys.executable, "benchmarks/soak.py", *flags.split()],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
    report = json.loads(soak.stdout)
    assert report["outcomes"]["right"] + report["outcomes"]["disconnected"] == 200
    assert sum(report["faults"].values()) == 4 and report["restarts"] >= 2

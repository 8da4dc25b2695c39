"""The files in deploy/ and their manual, as far as they can be checked without a container."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from inspan.cli import serve
from inspan.cli.parser import Parser
from inspan.server.access import OPEN_PATHS
from inspan.server.options import DEFAULT_PORT

ROOT = Path(__file__).parents[2]
MANIFESTS = ("kubernetes.yaml", "kuberay.yaml")


def read(name):
    return (ROOT / "deploy" / name).read_text()


def configure(words):
    parser = Parser(prog="inspan serve")
    serve.add_arguments(parser)
    return serve.configure(serve.read_flags(parser.parse(words)))


def flags_after(start, text):
    (line,) = re.findall(rf"{start} (.*)", text)
    return shlex.split(line)


def pods(name):
    """The one that serves comes first."""
    spec = next(yaml.safe_load_all(read(name)))["spec"]
    groups = [spec.get("headGroupSpec", spec), *spec.get("workerGroupSpecs", [])]
    return [group["template"]["spec"] for group in groups for _ in range(group.get("replicas", 1))]


def server_flags(container):
    if "command" not in container:
        return container["args"]
    (script,) = container["args"]
    subprocess.run(["bash", "-n", "-c", script], check=True, timeout=30)
    return flags_after("exec inspan serve", script)


def test_the_image_takes_the_arguments_of_vllms():
    (entry_point,) = re.findall(r"^ENTRYPOINT (.*)", read("Containerfile"), re.M)
    assert json.loads(entry_point) == ["inspan", "serve"]
    assert "ENV INSPAN_HOST=0.0.0.0" in read("Containerfile")
    manual = (ROOT / "docs" / "deploy.md").read_text()
    settings, _ = configure(flags_after(r"--stop-timeout \d+ inspan:\S+", manual))
    assert settings.tensor_parallel_size == 2


def test_the_image_copies_all_that_a_build_reads():
    lines = re.findall(r"^COPY (.*) \S+$", read("Containerfile"), re.M)
    copied = " ".join(lines).split()
    (readme,) = re.findall(r'^readme = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert {"pyproject.toml", "src", readme} <= set(copied)
    assert all((ROOT / name).exists() for name in copied)


def test_the_unit_outwaits_a_drain():
    _, options = configure(flags_after("ExecStart=.*/inspan serve", read("inspan.service")))
    (patience,) = re.findall(r"TimeoutStopSec=(\d+)", read("inspan.service"))
    assert int(patience) > options.shutdown_timeout


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_has_a_gpu_for_each_rank_and_outwaits_a_drain(name):
    containers = [pod["containers"][0] for pod in pods(name)]
    settings, options = configure(server_flags(containers[0]))
    assert sum(c["resources"]["limits"]["amd.com/gpu"] for c in containers) == settings.replica_size
    assert pods(name)[0]["terminationGracePeriodSeconds"] > options.shutdown_timeout


@pytest.mark.parametrize("name", MANIFESTS)
def test_probes_need_no_key_and_let_a_recovery_finish(name):
    (container,) = pods(name)[0]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["path"] for probe in probes] == ["/live", "/live", "/health"]
    assert all(p["path"] in OPEN_PATHS and ports[p["port"]] == DEFAULT_PORT for p in probes)

import json
import subprocess

from tests.serving import START_SECONDS, write_tiny_model


def test_every_node_is_examined_and_the_links_between_them_are_tried(network):
    first, second = network.hosts[:2]
    (first.folder / "own/examined").mkdir()
    write_tiny_model(first.folder / "own/examined")
    remembered = sorted((first.folder.parent / "cache").rglob("*.json"))
    arguments = (
        "doctor",
        first.own / "examined",
        "--distributed-executor-backend",
        "ray",
        "--json",
    )
    doctor = first.python("-m", "inspan", *arguments, stdout=subprocess.PIPE)
    report = json.loads(doctor.communicate(timeout=START_SECONDS)[0])

    hosts = [f"twin ({host.address})" for host in (first, second)]
    assert [node["host"] for node in report["nodes"]] == hosts
    assert [(finding["host"], finding["cause"]) for finding in report["findings"]] == [
        (host, "model-not-found") for host in hosts
    ]
    assert "model.safetensors" in report["findings"][0]["seen"]
    assert "no folder" in report["findings"][1]["seen"]
    assert report["transports"] == [{"name": name, "passed": True} for name in ("tcp", "gloo")]
    assert sorted((first.folder.parent / "cache").rglob("*.json")) == remembered
    assert doctor.returncode == 1

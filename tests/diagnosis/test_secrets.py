import pytest

from inspan.diagnosis.machine.host import read_machine
from inspan.diagnosis.secrets import without_secrets


@pytest.mark.parametrize(
    "template",
    [
        "HF_TOKEN={}",
        "VLLM_API_KEY={}",
        "RAY_REDIS_PASSWORD={}",
        "Authorization: Bearer {}",
        'RAY_JOB_CONFIG={{"HF_TOKEN": "{}"}}',
        "HF_ENDPOINT=https://user:{}@hub.invalid/x",
        "/models/hf_{}/config.json",
    ],
)
def test_a_secret_is_removed(template):
    assert without_secrets(template.format("a1B2" * 8)).count("a1B2") == 0


def test_this_processs_own_secrets_are_removed_wherever_they_appear(monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "open sesame")
    assert without_secrets("The hub refused open sesame.") == "The hub refused [removed]."


def test_no_word_of_a_secret_variable_is_kept(tmp_path):
    machine = read_machine(tmp_path, {"RAY_REDIS_PASSWORD": "a b|c", "NCCL_DEBUG": "INFO"})
    assert machine.variables == {"RAY_REDIS_PASSWORD": "[removed]", "NCCL_DEBUG": "INFO"}


def test_settings_are_kept():
    text = "NCCL_IB_PKEY=1 TOKENIZERS_PARALLELISM=false VLLM_MAX_TOKENS=8 https://hub.invalid/a@b"
    assert without_secrets(text) == text

"""Command lines, files and variables that were written for vLLM."""

import json
import os
import shlex
from pathlib import Path

import flags as flags_page
import pytest
import trustme

from inspan import LLM, InspanError
from inspan.cli import serve
from inspan.cli.parser import Parser
from inspan.cli.serve.flags import FLAGS
from inspan.core.flags import flag_name
from inspan.core.settings import Settings, require_disk_folder
from inspan.front.python_api import llm
from inspan.server.options import ServerOptions
from inspan.vllm_settings import NEEDLESS, RULES, UNSUPPORTED
from inspan.vllm_settings.speculative import KEY_FLAGS

VLLM_FLAGS = Path(__file__).with_name("vllm_flags.txt").read_text().split()  # of version 0.32
HONOURED = list(map(flag_name, FLAGS))


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


def read(line):
    parser = Parser(prog="inspan serve")
    serve.add_arguments(parser)
    return serve.read_flags(parser.parse(shlex.split(line)))


def configure(line):
    return serve.configure(read(line))


def refusal(line):
    with pytest.raises(InspanError) as raised:
        configure(line)
    assert raised.value.cause == "bad-setting"
    return str(raised.value)


def test_every_flag_of_vllm_has_exactly_one_kind():
    sorted_flags = [*HONOURED, *(rule.flag for rule in (*NEEDLESS, *UNSUPPORTED))]
    assert len(set(sorted_flags)) == len(sorted_flags)
    assert set(VLLM_FLAGS) - set(sorted_flags) == set()


def test_every_honoured_flag_goes_somewhere():
    names = {flag[2:].replace("-", "_") for flag in HONOURED if not flag.startswith("--ssl")}
    fields = {*Settings.__struct_fields__, *ServerOptions.__dataclass_fields__}
    assert set(Settings.__struct_fields__) <= names
    by_the_command = "config hf_token host port uds served_model_name api_key log_level"
    assert names - fields == {*by_the_command.split(), *KEY_FLAGS}


def test_the_page_is_current():
    assert flags_page.PAGE.read_text() == flags_page.page(), "Run scripts/flags.py."


@pytest.mark.parametrize(
    ("line", "expected", "needless"),
    [
        (
            "facebook/opt-125m --tensor-parallel-size 2 --distributed-executor-backend ray "
            "--trust-remote-code --enforce-eager",
            {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
            [],
        ),
        (
            "Qwen/QwQ-32B-preview --host=0.0.0.0 --port=8000 --max-model-len=2048 --enforce-eager "
            "--dtype=half --tensor-parallel-size 2 --disable-custom-all-reduce --trust-remote-code",
            {"max_model_len": 2048, "dtype": "half", "disable_custom_all_reduce": True},
            [],
        ),
        (
            "./model/a.gguf --tensor-parallel-size 2 --max-model-len 32000 "
            "--gpu-memory-utilization 0.8 --chat-template ./model/chat_template.jinja",
            {"model": "./model/a.gguf", "chat_template": "./model/chat_template.jinja"},
            [],
        ),
        (
            "./gemma-3-4b-it --tensor-parallel-size 2 --max-model-len 65536 --port 8120 "
            "--trust-remote-code --served-model-name gemma3-4b --enable-chunked-prefill "
            "--max-num-batched-tokens 2048 --gpu-memory-utilization 0.90",
            {"max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.9},
            ["--enable-chunked-prefill"],
        ),
        (
            "--model m --tool-call-parser mistral --enable-auto-tool-choice --max-model-len 128000 "
            '--gpu_memory_utilization=0.9 --kv_cache_dtype="fp8_e4m3" --enable-prefix-caching',
            {"model": "m", "kv_cache_dtype": "fp8_e4m3", "gpu_memory_utilization": 0.9},
            [],
        ),
        (
            "m --tokenizer_mode mistral --config_format mistral --load_format mistral",
            dict.fromkeys(["tokenizer_mode", "config_format", "load_format"], "mistral"),
            [],
        ),
        (
            "--trust_remote_code my_model -tp=2",
            {"model": "my_model", "trust_remote_code": True},
            [],
        ),
        ("m -q awq_marlin", {"quantization": "awq"}, ["--quantization"]),
        ("m --limit_mm_per_prompt 'image=10'", {"max_images": 10}, []),
        ("m --limit-mm-per-prompt image=2,video=0", {"max_images": 2}, []),
        ("""m --limit-mm-per-prompt '{"image": 0}'""", {"max_images": 0}, []),
        (
            """m --limit-mm-per-prompt '{"image": {"count": 3, "width": 9}}'""",
            {"max_images": 3},
            [],
        ),
        ("m --limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video=0", {"max_images": 4}, []),
        ("m --limit-mm-per-prompt.image 4 --language-model-only", {"max_images": 0}, []),
        ("m --mm-processor-kwargs.max_pixels 9", {"mm_processor_kwargs": {"max_pixels": 9}}, []),
        ("m --allowed-media-domains a.test b", {"allowed_media_domains": ("a.test", "b")}, []),
        ("m --max-model-len 32k", {"max_model_len": 32000}, []),
        ("m --max-model-len 32K", {"max_model_len": 32768}, []),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}, []),
        ("m --max-model-len -1", {"max_model_len": None}, []),
        ("m --no_enable_prefix_caching", {"enable_prefix_caching": False}, []),
        ("m --enable-prefix-caching=False", {"enable_prefix_caching": False}, []),
        ("m --tensor-parallel 2 –seed 3", {"tensor_parallel_size": 2, "seed": 3}, []),
        ("m --hf-overrides.rope_theta 5", {"hf_overrides": {"rope_theta": 5}}, []),
        ("m --cpu-offload-gb 1.5", {"cpu_offload_gb": 1.5}, []),
        ("m -O3 -cc.mode=0", {}, ["--compilation-config", "--optimization-level"]),
        ("m --load-format fastsafetensors", {"load_format": "auto"}, ["--load-format"]),
        (
            "m --no-enable-prompt-embeds --offload-group-size 0.0 --rope-scaling '{ }' -q None",
            {},
            ["--rope-scaling", "--enable-prompt-embeds", "--offload-group-size", "--quantization"],
        ),
        (
            "m --override-generation-config.top_k 5 --override_generation_config.top_p=0.5",
            {"override_generation_config": {"top_k": 5, "top_p": 0.5}},
            [],
        ),
    ],
)
def test_a_command_line(caplog, line, expected, needless):
    settings, _ = configure(line)
    assert {name: getattr(settings, name) for name in expected} == expected
    assert [message.split()[0] for message in caplog.messages] == needless


def test_the_servers_own_flags():
    _, options = configure(
        "m --served-model-name a_1 b --api-key sesame --api-key other --reasoning-parser qwen3 "
        "--default-chat-template-kwargs.enable_thinking False --allowed-origins '[\"http://a\"]'"
    )
    assert options.model_names == ("a_1", "b")
    assert options.api_keys == ("sesame", "other")
    assert options.default_chat_template_kwargs == {"enable_thinking": False}
    assert (options.reasoning_parser, options.allowed_origins) == ("qwen3", ["http://a"])
    assert "sesame" not in repr(options)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --enfore-eager", "Did you mean --enforce-eager?"),
        ("m --max_model_length=8", "Did you mean --max-model-len?"),
        ("m --tp 2", "Did you mean -tp?"),
        ("m -dtype half", "Did you mean --dtype?"),
        ("m --api-kee sesame", "Did you mean --api-key?"),
        ("m --max-num 2", "There is no flag --max-num."),
        ("m --max-model-len 1.5", "32k"),
        ("m --enforce-eager=perhaps", "true or false"),
        ("m --override-generation-config {top_k:5}", "JSON object"),
        ("m --max-num-queued-reqs 0", ">= 1"),
        ("m --request-limits.body_size 9", "unknown field `body_size`"),
        ("m --shutdown-timeout nan", "--shutdown-timeout cannot be nan"),
        ("m --model n", "they differ"),
        ("--served-model-name a m", "Put it first"),
        ("m --api-key ''", "empty"),
        ("m --api-key sesameé", "HTTP header"),
        ("m --mamba-ssm-cache-dtype float16", "--mamba-ssm-cache-dtype float16 is not supported"),
        ("m --load-format tensorizer", "--load-format cannot be 'tensorizer'"),
        ("m -q bitsandbytes", "Use one of: auto-round, awq, compressed-tensors"),
        ("m --limit-mm-per-prompt 2", "such as image=2"),
        ("m --limit-mm-per-prompt image=-1", ">= 0"),
        ("m --limit-mm-per-prompt images=1", "'images'"),
        ("""m --kv-transfer-config '{"key": "sesame"}'""", "--kv-transfer-config is not"),
        ("m --ssl-keyfile k", "Add --ssl-certfile"),
        ("m --ssl-certfile gone.pem", "gone.pem cannot be read"),
        ("m --ssl-certfile c --ssl-cert-reqs 2", "Add --ssl-ca-certs"),
        ("m --config gone.yaml", "gone.yaml cannot be read"),
    ],
)
def test_a_mistake(line, words):
    message = refusal(line)
    assert words in message
    assert len(message.splitlines()) == 2
    assert "sesame" not in message


def test_a_key_that_is_not_the_certificates(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("localhost").cert_chain_pems[0].write_to_path(tmp_path / "cert")
    authority.issue_cert("localhost").private_key_pem.write_to_path(tmp_path / "key")
    assert "matches" in refusal(f"m --ssl-certfile {tmp_path}/cert --ssl-keyfile {tmp_path}/key")


def test_all_the_unsupported_flags_are_named_at_once(caplog):
    message = refusal('m --code-revision x --logprobs_mode="raw_logits" --swap-space 4')
    assert "--code-revision x is not supported" in message
    assert "--logprobs-mode raw_logits is not supported" in message
    assert not caplog.messages


def test_each_sorted_flag_is_parsed_and_named(caplog):
    def line(rules):
        return " ".join(r.flag if r.arity == "switch" else f"{r.flag} 7" for r in rules)

    assert configure(f"m {line(NEEDLESS)}")[0] == Settings(model="m")
    assert [message.split()[0] for message in caplog.messages] == [r.flag for r in NEEDLESS]
    *refused, _ = refusal(f"m {line(RULES.values())}").removeprefix("[bad-setting] ").splitlines()
    assert [text.split()[0] for text in refused] == [rule.flag for rule in UNSUPPORTED]


def test_variables(monkeypatch, caplog):
    values = {"API_KEY": "sesame\n", "USE_V1": "1", "USE_MODELSCOPE": "False", "NEW": "secret"}
    for name, value in values.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    assert configure("m")[1].api_keys == ("sesame",)
    assert "VLLM_USE_V1 is not needed." in caplog.text
    assert caplog.messages[-1] == "Inspan does not read VLLM_NEW."
    assert configure("m --api-key other")[1].api_keys == ("other",)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert "VLLM_USE_MODELSCOPE True is not supported" in refusal("m")


CONFIG = """\
# für den Test
model: org/m
served_model_name: [1.10, no]
api-key: 0123
max-model-len: 32k
enforce-eager: True
enable-prefix-caching: no
revision:
device-ids: [1, 0]
allowed-origins:
  - http://a
--seed: 5
default-chat-template-kwargs: {enable_thinking: false}
"""
CONFIGURED = {
    "model": "org/m",
    "served_model_name": ["1.10", "no"],
    "api_key": ["0123"],
    "max_model_len": 32000,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "device_ids": [1, 0],
    "allowed_origins": ["http://a"],
    "seed": 5,
    "default_chat_template_kwargs": {"enable_thinking": False},
}


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"---\n{CONFIG}...\n".encode(),
        json.dumps(CONFIGURED).encode(),
    ],
    ids=["plain", "notepad", "powershell", "markers", "json"],
)
def test_a_config_file(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content)
    assert read(f"--config {path}") == CONFIGURED | {"config": str(path)}
    given = read(f"other --seed 1 --config {path} --no-enforce-eager --served-model-name x")
    won = {"model": "other", "seed": 1, "enforce_eager": False, "served_model_name": ["x"]}
    assert given == CONFIGURED | won | {"config": str(path)}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"seed: 1\nmax-model-lenn: 8", "line 2: There is no flag --max-model-lenn"),
        (b"seed: many", "line 1: argument --seed"),
        (b"seed: 1\napi-key: sesame: [", "line 2 is not valid YAML"),
        (b"--seed 1", "does not hold flags"),
        (b"config: other.yaml", "only on the command line"),
        (b"seed: !!python/object/apply:os.getpid [1]", "not valid YAML"),
        (b"rope-scaling: {factor: 5}", "--rope-scaling is not supported"),
        (b"seed: \xff", "UTF-8"),
    ],
)
def test_a_bad_config_file(tmp_path, content, words):
    (tmp_path / "config.yaml").write_bytes(content)
    message = refusal(f"m --config {tmp_path}/config.yaml")
    assert words in message
    assert "sesame" not in message


def test_llm_sorts_its_keywords_in_the_same_way(monkeypatch, caplog):
    def stop_at(settings):
        raise LookupError(settings)

    monkeypatch.setattr(llm, "BackgroundFront", stop_at)
    with pytest.raises(LookupError) as raised:
        LLM("m", swap_space=4, disable_log_stats=True, quantization=None, tokenizer=Path())
    assert raised.value.args == (
        Settings(model="m", tokenizer=".", keeper=False, spare_worker=False),
    )
    assert len(caplog.messages) == 2
    with pytest.raises(InspanError, match="--enable-prompt-embeds is not supported"):
        LLM("m", enable_prompt_embeds=True)
    with pytest.raises(InspanError, match="Did you mean trust_remote_code"):
        LLM("m", trust_remote_cod=True)


def test_the_flags_of_the_cache_tiers_are_never_ignored(tmp_path):
    assert "Add --kv-disk-dir" in refusal("m --kv-disk-size 1.5")
    assert "through host memory" in refusal("m --kv-disk-dir kv --kv-offloading-size 0")
    assert "caching is off" in refusal("m --kv-offloading-size 4 --no-enable-prefix-caching")
    (tmp_path / "file").touch()
    with pytest.raises(InspanError, match="kv cannot be written: Not a directory"):
        require_disk_folder(Settings(model="m", kv_disk_dir=str(tmp_path / "file" / "kv")))

"""One server, started on an adapter's folder, with a second adapter beside it."""

import openai
import pytest
import transformers

from tests.adapters import saved_adapter
from tests.serving import serving, wait_until, write_tiny_model

PROMPT = list(range(100, 140))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    config = transformers.AutoConfig.from_pretrained(write_tiny_model(root), vocab_size=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for seed, name in enumerate(["own", "sql", "later"]):
        saved_adapter(model, root / name, seed, lora_alpha=64)
    saved_adapter(model, root / "dora", use_dora=True)
    return root


@pytest.fixture(scope="module")
def adapted(folders):
    flags = "--load-format dummy --max-model-len 256 --num-gpu-blocks-override 64 --max-loras 1"
    flags += f" --served-model-name tuned --lora-modules sql={folders}/sql"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with serving(folders / "own", *flags.split(), env=env) as server:
        yield server


def complete(server, model):
    """Its scores, and how much of the prompt was cached."""
    reply = server.client.completions.create(
        model=model, prompt=PROMPT, max_tokens=4, temperature=0, logprobs=0
    )
    assert reply.model == model
    scores = pytest.approx(reply.choices[0].logprobs.token_logprobs, abs=0.02)
    return scores, reply.usage.prompt_tokens_details.cached_tokens


def load(server, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def test_a_name_that_is_loaded_again_gets_the_new_weights_and_pages(adapted, folders):
    (own, _), (sql, cached) = complete(adapted, "tuned"), complete(adapted, "sql")
    assert own.expected != sql and cached == 0
    assert load(adapted, "x", folders / "own").text.startswith("Success")
    scores, cached = complete(adapted, "x")
    assert scores.expected == own and cached == 32

    assert load(adapted, "x", folders / "later").status_code == 400
    assert load(adapted, "x", folders / "later", load_inplace=True).status_code == 200
    scores, cached = complete(adapted, "x")
    assert scores.expected not in (own, sql) and cached == 0
    cards = {card.id: (card.root, card.parent) for card in adapted.client.models.list()}
    assert cards == {
        "tuned": (str(folders), None),
        "sql": (f"{folders}/sql", "tuned"),
        "x": (f"{folders}/later", "tuned"),
    }

    asked = {"model": "x", "max_tokens": 150, "extra_body": {"ignore_eos": True}}
    stream = adapted.client.chat.completions.create(
        messages=[{"role": "user", "content": "Hi"}], stream=True, **asked
    )
    assert unload(adapted, "x").status_code == 200
    assert [*stream][-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.NotFoundError):
        complete(adapted, "x")
    assert unload(adapted, "x").status_code == 404


def test_the_metrics_name_the_adapters_in_use(adapted):
    def says(labels):
        return labels in adapted.http.get("/metrics").text

    assert says('running_lora_adapters="",waiting_lora_adapters=""')
    with adapted.worker_paused():
        stream = adapted.client.completions.create(model="sql", prompt="a", stream=True)
        wait_until(lambda: says('running_lora_adapters="sql"'), "the first step")
    stream.close()


def test_a_load_that_fails_changes_nothing(adapted, folders):
    for name, folder, status, words in [
        ("sql", "dora", 400, "use_dora"),
        ("sql", "missing", 404, "There is no folder"),
        ("tuned", "later", 400, "another model"),
        ("", "later", 400, "lora_name"),
    ]:
        reply = load(adapted, name, folders / folder, load_inplace=True)
        assert reply.status_code == status and words in reply.json()["error"]["message"]
    assert adapted.client.models.retrieve("sql").root == f"{folders}/sql"
    assert unload(adapted, "tuned").status_code == 404


def test_the_routes_are_off_by_default(tiny_server, folders):
    for reply in (load(tiny_server, "x", folders / "sql"), unload(tiny_server, "x")):
        assert reply.status_code == 404 and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text

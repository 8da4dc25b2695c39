"""The flags that replace a model's tokenizer, chat template and sampling defaults."""

import json

import pytest
from tokenizers import Tokenizer, models

from inspan import InspanError
from inspan.checkpoint.config import GenerationDefaults
from inspan.core.settings import Settings
from inspan.front.model.served_model import open_model
from tests.serving import write_tiny_model

TEMPLATE = "{{ messages[0].content }}{{ eos_token }}"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens a model whose own tokenizer knows one word. `other` is a second model."""
    monkeypatch.chdir(tmp_path)
    for name, temperature in (("own", 0.5), ("other", 0.25)):
        (tmp_path / name).mkdir()
        write_tiny_model(tmp_path / name, temperature=temperature, top_k=3, eos_token_id=9)
    Tokenizer(models.WordLevel({"?": 0}, "?")).save("own/tokenizer.json")
    (tmp_path / "own/tokenizer_config.json").write_text(json.dumps({"eos_token": "?"}))

    def open_with(**settings):
        settings = Settings(model="own", load_format="dummy", **settings)
        return open_model(settings, open_with.notices.append)

    open_with.notices = []
    return open_with


@pytest.mark.parametrize("name", ["other", "other/tokenizer.json"])
def test_another_tokenizer_brings_its_template(opened, name):
    model = opened(tokenizer=name)
    assert (
        model.tokenizer.encode("Hello")
        == Tokenizer.from_file("other/tokenizer.json").encode("Hello").ids
    )
    assert "<|im_start|>" in model.chat_template.source


def test_a_template_is_a_file_or_text(opened, tmp_path):
    (tmp_path / "saved.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    for given in ("saved.jinja", TEMPLATE):
        template = opened(chat_template=given).chat_template
        assert template.render([{"role": "user", "content": "Hi"}], True, {}) == "Hi?"


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("auto", None, {"temperature": 0.5, "top_k": 3}),
        ("auto", {"top_k": 7}, {"temperature": 0.5, "top_k": 7}),
        ("vllm", None, {}),
        ("vllm", {"max_new_tokens": 4}, {"max_new_tokens": 4}),
        ("other", None, {"temperature": 0.25, "top_k": 3}),
    ],
)
def test_sampling_defaults(opened, source, overrides, expected):
    model = opened(generation_config=source, override_generation_config=overrides)
    assert model.defaults == GenerationDefaults(**expected, eos_tokens=frozenset({2, 9}))
    assert not opened.notices


def test_an_override_with_no_effect_is_named(opened):
    opened(override_generation_config={"do_sample": True})
    assert "do_sample" in opened.notices[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chat_template": "gone.jinja"}, "gone.jinja does not exist"),
        ({"chat_template": "{% for %}"}, "broken at line 1"),
        ({"tokenizer": "."}, "has no tokenizer.json"),
        ({"tokenizer_revision": "v2"}, "--tokenizer-revision picks"),
        ({"generation_config": "gone"}, "gone/generation_config.json"),
        ({"override_generation_config": {"top_p": 2}}, "--override-generation-config has a bad"),
    ],
)
def test_a_mistake(opened, settings, words):
    with pytest.raises(InspanError, match=f"bad-setting.*{words}"):
        opened(**settings)


IN_LINES = "{% for m in messages %}\n<é>{{ m.content }}\n{% endfor %}\n<a>\n"


@pytest.mark.parametrize(
    "content, is_stray",
    [
        (IN_LINES.encode(), False),
        (IN_LINES.replace("\n", "\r\n").encode("utf-8-sig"), False),
        (IN_LINES.replace("\n", "\r\n").encode("utf-16"), False),
        (IN_LINES.replace("%}\n", "-%}  \n").encode(), False),
        (IN_LINES.replace("%}\n", "%} \n").encode(), True),
        (f"{IN_LINES}\n".encode(), True),
    ],
)
def test_a_template_as_people_save_it(opened, tmp_path, content, is_stray):
    (tmp_path / "saved.jinja").write_bytes(content)
    model = opened(chat_template=str(tmp_path / "saved.jinja"))
    prompt = model.render_chat([{"role": "user", "content": "Hi"}], True, {})
    assert (prompt != "<é>Hi\n<a>") == is_stray
    assert any("spaces at the ends of lines" in notice for notice in opened.notices) == is_stray

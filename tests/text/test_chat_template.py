import json

import pytest
from transformers import AutoTokenizer

from inspan import InspanError, RequestError
from inspan.text.chat_template import ChatTemplate
from tests.serving import model_folder

MESSAGES = [{"role": "user", "content": "<é & 你>"}, {"role": "assistant", "content": " Hi "}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{{ options | tojson(indent=2) }} {{ strftime_now('%%') }} {{ tools is none }}
{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}
"""


def test_the_dialect_is_that_of_transformers():
    theirs = AutoTokenizer.from_pretrained(model_folder())
    variables = {"enable_thinking": False, "options": {"b": 1, "a": [None]}}
    expected = theirs.apply_chat_template(
        MESSAGES, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False, **variables
    )
    ours = ChatTemplate(TEMPLATE, {"bos_token": theirs.bos_token, "eos_token": theirs.eos_token})
    assert ours.render(MESSAGES, True, variables) == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('Take turns') }}", "Take turns"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_failing_template_is_a_bad_request(source, reason):
    with pytest.raises(RequestError, match=reason):
        ChatTemplate(source, {}).render(MESSAGES, True, {})


def test_where_a_models_template_comes_from(tmp_path):
    assert ChatTemplate.of_model(tmp_path, {}) is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert ChatTemplate.of_model(tmp_path, {}).source == "plain"
    (tmp_path / "chat_template.jinja").write_text("own file")
    assert ChatTemplate.of_model(tmp_path, {}).source == "own file"
    (tmp_path / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(InspanError, match="broken chat template"):
        ChatTemplate.of_model(tmp_path, {})

import json
import string

import pytest

from tests.image_host import image_host
from tests.scripted_model import write_scripted_model
from tests.server.scripts import SCRIPTS
from tests.server.support import MOST_IMAGES, QUEUE, STRICT_LIMITS
from tests.serving import MODEL, serving, write_tiny_model
from tests.templates import source
from tests.vision_models import TEXT, VisionModel

# The tiny model has a token for each byte, and the real templates would fill its context.
TERSE_TEMPLATE = """\
{% if tools %}{{ tools | map(attribute="function") | list | tojson }}{% endif %}
{% for message in messages %}
{{ message.role[0] }}:{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}{{ part.text if "text" in part else "[IMG]" }}{% endfor %}
{% endif %}
{% for call in message.tool_calls or [] %}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{% endfor %}
{% endfor %}"""


@pytest.fixture(scope="session")
def server():
    """float32, so that greedy text does not depend on what a request is batched with."""
    with serving(MODEL, "--dtype", "float32", "--max-model-len", 256) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"), top_k=1, max_new_tokens=5)
    flags = ["--load-format", "dummy", "--dtype", "float32", "--served-model-name", "tiny", "alias"]
    with serving(folder, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Qwen3's template, and no flag for tools or reasoning."""
    folder = tmp_path_factory.mktemp("qwen")
    write_scripted_model(folder, source("qwen3"), SCRIPTS, plain=["<think>", "</think>"])
    with serving(folder, "--dtype", "float32", "--served-model-name", MODEL) as running:
        yield running


@pytest.fixture(scope="session")
def allowed_host():
    with image_host() as host:
        yield host


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    model = VisionModel("mistral3", tmp_path_factory.mktemp("vision"))
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    network = model.save_weights()
    letters = model.tokenizer.encode(string.ascii_letters)  # so that answers differ as text
    network.lm_head.weight.data[[t for t in range(TEXT["vocab_size"]) if t not in letters]] = 0
    network.save_pretrained(model.folder)
    (model.folder / "chat_template.jinja").write_text(TERSE_TEMPLATE)
    return model


@pytest.fixture(scope="session")
def strict(vision_model, allowed_host):
    """A tiny vision model behind lowered limits, started with few open files allowed."""
    flags = [
        *("--dtype", "float32", "--served-model-name", MODEL),
        *("--allowed-media-domains", allowed_host.address),
        *("--limit-mm-per-prompt", json.dumps({"image": MOST_IMAGES})),
        *("--max-num-queued-reqs", QUEUE, "--request-limits", json.dumps(STRICT_LIMITS)),
    ]
    prefix = ["sh", "-c", 'ulimit -Sn 512 && exec "$@"', "sh"]
    with serving(vision_model.folder, *flags, prefix=prefix) as running:
        yield running

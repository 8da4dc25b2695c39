"""Running the models of tests/vision_models.py, and comparing them with transformers."""

import base64
import io

from inspan import LLM
from tests.parity.support import DEVICE, assert_matches_in, preempting

PAGE = 16
STEP = 40  # tokens: fewer than most of the images have, and a few more than Gemma's


def engine(model, dtype, **settings):
    limits = {"max_num_batched_tokens": STEP, "max_num_seqs": 8, **preempting(24)}
    return LLM(model.folder, dtype=dtype, block_size=PAGE, max_model_len=320, **limits, **settings)


def assert_all_match(model, reference, asked, dtype="float32", **options):
    """`asked` holds ((text, images), result) for each request."""
    inputs = [model.inputs(*prompt) for prompt, _ in asked]
    results = [result for _, result in asked]
    for own, result in zip(inputs, results, strict=True):
        assert [result.prompt_token_ids] == own.pop("input_ids").tolist()
    assert_matches_in(dtype, reference.to(DEVICE), results, inputs, **options)


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

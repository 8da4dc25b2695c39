"""Models that take images, through the whole engine, against transformers."""

from itertools import product

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

from tests.parity.images import PAGE, assert_all_match, data_url, engine
from tests.parity.support import (
    TOLERANCES,
    TOP,
    layout,
    layout_name,
    needs_gpu,
    on_the_cpu,
    preemptions,
    scored,
    worker,
)
from tests.serving import serving
from tests.vision_models import TOWERS, VisionModel, noise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run_traffic(llm, model):
    """Two images, the same again, one of them changed, and then more than the cache holds."""
    mark, image_token = model.mark, model.config.image_token_id
    asked = []

    def ask(prompts, max_tokens, **changes):
        params = scored(max_tokens, logit_bias={image_token: -100}, **changes)
        requests = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in prompts]
        results = llm.generate(requests, params)
        asked.extend(zip(prompts, results, strict=True))
        return results

    text = f"Here is the first:\n{mark} and here is the second: {mark} How do these two differ?"
    wide, tall, other = noise(90, 41), noise(37, 75, seed=1), noise(37, 75, seed=2)
    first, same, changed = (ask([(text, [wide, last])], 4)[0] for last in (tall, tall, other))
    places = [place for place, token in enumerate(first.prompt_token_ids) if token == image_token]
    second_start = places[model.our_processor().prepare(wide).tokens]
    assert first.num_cached_tokens == 0
    assert same.num_cached_tokens > places[-1]
    assert changed.prompt_token_ids == first.prompt_token_ids
    assert changed.num_cached_tokens <= second_start
    if not model.family.startswith(("qwen3_5", "qwen4")):  # a state is kept only at a few places
        assert changed.num_cached_tokens > second_start - PAGE
    assert (_best_scores(first) - _best_scores(changed)).abs().max() > 10 * TOLERANCES["float32"]

    crowd = [(f"{'so ' * row}{mark}", [noise(30 + row * 9, 60, seed=row)]) for row in range(4)]
    crowd[1:1] = [("No image here.", []), (f"Nor is {mark} one.", [])]
    ask(crowd, 50, temperature=1.0, seed=3)
    assert preemptions(llm) > 0
    return asked


def _best_scores(result):
    rows = result.outputs[0].logprobs
    return torch.tensor([sorted(score.logprob for score in row.values())[-TOP:] for row in rows])


@on_the_cpu
@pytest.mark.parametrize(
    "family, ranks",
    [
        ("gemma3", layout(tp=2, pp=2)),
        ("idefics3", layout(tp=2)),
        ("mistral3", layout(pp=2)),
        ("qwen3_5", layout(tp=2, pp=2)),
        ("qwen3_5_moe", layout()),
        ("qwen4_exp", layout()),
        ("qwen3_vl", layout()),
        ("qwen3_vl_moe", layout(tp=2, pp=2)),
    ],
    ids=layout_name,
)
def test_on_the_cpu(family, ranks, tmp_path, capfd):
    model = VisionModel(family, tmp_path)
    reference = model.save_weights()
    with engine(model, "float32", **ranks) as llm:
        asked = run_traffic(llm, model)
    assert_all_match(model, reference, asked)
    assert "unused" not in capfd.readouterr().err


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "family, dtype", [*product(TOWERS, ["float32", "bfloat16"]), ("qwen3_vl", "float32")]
)
def test_on_the_gpu(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it convolves in 19 bits
    model = VisionModel(family, tmp_path)
    reference = model.save_weights()
    with engine(model, dtype) as llm:
        assert worker(llm).kernels == "triton"
        assert worker(llm).graphs
        asked = run_traffic(llm, model)
    # In bfloat16, transformers' own Qwen3.5 is 0.15 from its float32 self on these weights.
    slack = 2 if (family, dtype) == ("qwen3_5", "bfloat16") else 1
    assert_all_match(model, reference, asked, dtype, worst=slack * TOLERANCES[dtype])


def circle(colour):
    image = PIL.Image.new("RGB", (400, 300), "white")
    PIL.ImageDraw.Draw(image).ellipse((100, 50, 300, 250), colour)
    return image


def test_real_smolvlm_names_the_colour_of_a_circle():
    question = {"type": "text", "text": "What colour is the circle?"}
    flags = ["--dtype", "float32", "--max-model-len", "512", "--num-gpu-blocks-override", "32"]
    flags += ["--mm-processor-kwargs", '{"do_image_splitting": false}']
    choices = {}
    with serving(SMOLVLM, *flags) as server:
        for colour in ("red", "blue"):
            picture = {"type": "image_url", "image_url": {"url": data_url(circle(colour))}}
            reply = server.client.chat.completions.create(
                model=SMOLVLM,
                messages=[{"role": "user", "content": [picture, question]}],
                temperature=0,
                max_tokens=12,
                logprobs=True,
                extra_body={"return_token_ids": True},
            )
            choices[colour] = reply.choices[0]
            assert colour in reply.choices[0].message.content.lower()

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[circle("blue")], return_tensors="pt")
    assert [reply.prompt_token_ids] == inputs.input_ids.tolist()
    answer = choices["blue"].token_ids
    tokens = torch.tensor([reply.prompt_token_ids + answer[:-1]])
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    with torch.inference_mode():
        logits = reference(tokens, pixel_values=inputs.pixel_values).logits[0, -len(answer) :]
    best = logits.log_softmax(1).max(1)
    assert best.indices.tolist() == answer
    scores = [token.logprob for token in choices["blue"].logprobs.content]
    assert scores == pytest.approx(best.values.tolist(), abs=TOLERANCES["float32"])

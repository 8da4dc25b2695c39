"""A model in Devstral Small 2's form, from Mistral's own files alone: fp8, a tower and tekken."""

import numpy as np
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as their_images
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from inspan import LLM
from tests.checkpoint import mistral_files
from tests.checkpoint.gguf_files import MINISTRAL, SHAPE
from tests.checkpoint.mistral_files import DEVSTRAL_PARAMS, FP8_SCALE, TEKKEN_VOCAB
from tests.parity.images import data_url
from tests.parity.support import (
    DEVICE,
    add_noise,
    assert_matches,
    scored,
)
from tests.vision_models import BLOCKS, noise

MERGING = {"max_image_size": 72, "spatial_merge_size": 2}
PARAMS = DEVSTRAL_PARAMS | {
    "vocab_size": TEKKEN_VOCAB,
    "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
    "vision_encoder": BLOCKS | MERGING | {"adapter_bias": False, "mm_projector_id": "patch_merge"},
}


def saved_model(folder):
    """Its text layers hold only what fp8 can."""
    torch.manual_seed(0)
    text = SHAPE | {"vocab_size": TEKKEN_VOCAB, "rope_parameters": MINISTRAL}
    config = transformers.Mistral3Config(
        text_config=transformers.Ministral3Config(**text),
        vision_config=BLOCKS | {"model_type": "pixtral", "image_size": 72, "hidden_act": "silu"},
        tie_word_embeddings=False,
    )
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    add_noise(model, lambda name: name.endswith("weight"))
    for parameter in model.model.language_model.layers.parameters():
        if parameter.ndim == 2:
            parameter.data = (parameter / FP8_SCALE).to(torch.float8_e4m3fn).float() * FP8_SCALE
    model.save_pretrained(folder)
    return model


def test_a_chat_with_an_image(tmp_path, capfd, monkeypatch):
    model, folder = saved_model(tmp_path / "saved"), tmp_path
    mistral_files.write_native(tmp_path / "saved", folder, PARAMS, shards=2)
    tekken = mistral_files.write_tekken(folder, 13, image_patch_size=4, **MERGING)
    picture = noise(45, 30)
    image = {"type": "image_url", "image_url": {"url": data_url(picture)}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What is [IMG] this?"}, image]},
    ]
    with LLM(folder, dtype="float32", max_model_len=128, num_gpu_blocks_override=16) as llm:
        results = llm.chat(messages, scored(12, logit_bias={10: -100}))
    assert "unused" not in capfd.readouterr().err

    monkeypatch.setattr(their_images, "transform_image", lambda *_: np.zeros((3, 1, 1)))  # OpenCV
    request = ChatCompletionRequest.from_openai(messages)
    expected = MistralTokenizer.from_file(tekken).encode_chat_completion(request).tokens
    assert results[0].prompt_token_ids == expected
    pixels = transformers.PixtralImageProcessorPil()([picture], patch_size=8, return_tensors="pt")
    inputs = {key: torch.as_tensor(pixels[key]) for key in pixels}
    assert_matches(model.to(DEVICE), results, 5e-3, [inputs])

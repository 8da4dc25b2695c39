"""Tiny models that take images, with transformers' own processors as their reference."""

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from inspan.checkpoint.config import Config
from inspan.families import read_spec
from inspan.text.images import ImageProcessor
from inspan.text.tokenizer import Tokenizer
from tests.parity.support import add_noise

SPECIAL = [
    *("<pad>", "<s>", "</s>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
ID = SPECIAL.index
TEXT = {
    "vocab_size": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
BLOCKS = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TEXT = TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
# With few heads, ReLU would make ties, which transformers breaks in any order.
QWEN4 = {"hc_lowrank": 32, "indexer_n_heads": 20, "indexer_kv_heads": 1, "indexer_head_dim": 32}
QWEN4 |= {"indexer_budget": 24, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [3], "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
QWEN = {
    "vision_config": TOWER
    | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 25},
    "image_token_id": ID("<|image_pad|>"),
    "vision_start_token_id": ID("<|vision_start|>"),
    "vision_end_token_id": ID("<|vision_end|>"),
}
# Three taps, of which the last feeds the last layer of a first stage.
QWEN_VL = QWEN | {
    "vision_config": QWEN["vision_config"] | {"depth": 4, "deepstack_visual_indexes": [0, 1, 3]}
}
QWEN_VL_TEXT = TEXT | {
    "num_hidden_layers": 5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]},
}
CONFIGS = {
    "gemma3": lambda: transformers.Gemma3Config(
        text_config=TEXT | {"sliding_window": 24, "sliding_window_pattern": 2},
        vision_config=BLOCKS | {"image_size": 48},
        mm_tokens_per_image=36,
        boi_token_index=ID("<start_of_image>"),
        eoi_token_index=ID("<end_of_image>"),
        image_token_index=ID("<image_soft_token>"),
    ),
    "gemma4": lambda: transformers.Gemma4Config(
        text_config=TEXT
        | {
            "sliding_window": 24,
            "global_head_dim": 64,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 320,
            # The full layer comes first too, or what it makes of an image would reach no output.
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        },
        vision_config=BLOCKS
        | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 840}
        | {"use_clipped_linears": True, "standardize": True},
        boi_token_id=ID("<start_of_image>"),
        eoi_token_id=ID("<end_of_image>"),
        image_token_id=ID("<image_soft_token>"),
    ),
    "idefics3": lambda: transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=BLOCKS | {"image_size": 34},  # two pixels more than its patches cover
        image_token_id=ID("<image>"),
    ),
    "mistral3": lambda: transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "sliding_window": None},
        vision_config=BLOCKS | {"model_type": "pixtral", "image_size": 72, "hidden_act": "silu"},
        image_token_index=ID("[IMG]"),
    ),
    "qwen3_5": lambda: transformers.Qwen3_5Config(text_config=QWEN_TEXT, **QWEN),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeConfig(text_config=QWEN_TEXT | EXPERTS, **QWEN),
    "qwen4_exp": lambda: transformers.Qwen4ExpConfig(
        text_config=QWEN_TEXT | EXPERTS | QWEN4 | NGRAMS | {"eos_token_id": 2}, **QWEN
    ),
    "qwen3_vl": lambda: transformers.Qwen3VLConfig(text_config=QWEN_VL_TEXT, **QWEN_VL),
    "qwen3_vl_moe": lambda: transformers.Qwen3VLMoeConfig(
        text_config=QWEN_VL_TEXT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        **QWEN_VL,
    ),
}
MARKS = {
    "gemma3": "<start_of_image>",
    "gemma4": "<image_soft_token>",
    "idefics3": "<image>",
    "mistral3": "[IMG]",
}
TOWERS = ["gemma3", "idefics3", "mistral3", "qwen3_5"]


def noise(width, height, seed=0):
    """Coarse enough to survive any resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.NEAREST)


def byte_tokenizer():
    """It joins line breaks, as the real ones do."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [*SPECIAL, *sorted(byte_level.alphabet()), "ĊĊ", "ĊĊĊ"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    gemmas = {"boi_token": SPECIAL[3], "eoi_token": SPECIAL[4], "image_token": SPECIAL[5]}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=gemmas
    )


class VisionModel:
    """Saves a family's config, tokenizer and preprocessor config in `folder`."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.config, self.tokenizer = CONFIGS[family](), byte_tokenizer()
        self.pixels = _image_processor(family)
        for part in (self.config, self.tokenizer, self.pixels):
            part.save_pretrained(folder)
        self.mark = MARKS.get(family, "<|vision_start|><|image_pad|><|vision_end|>")

    def save_weights(self):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(self.config).eval()
        add_noise(model, lambda name: name.endswith("weight") and not self._adds_one(name))
        for name, parameter in model.named_parameters():
            if parameter.ndim > 3:  # a patch has many more values than its last edge
                parameter.data = parameter.data / 4
            if "position_embedding" in name or "pos_embed" in name:
                parameter.data = parameter.data * 4
        for name, buffer in model.named_buffers():  # Gemma 4's
            if name.endswith(("_min", "_max")):
                buffer.copy_((1 + torch.rand(())).bfloat16() * (-1 if name.endswith("n") else 1))
            elif ".std_" in name:
                buffer.copy_(torch.randn(buffer.shape).bfloat16())
        model.save_pretrained(self.folder)
        return model

    def _adds_one(self, name):
        in_text = "language_model" in name and "linear_attn" not in name
        return "soft_emb" in name or (
            in_text and self.family.startswith(("gemma3", "qwen3_5", "qwen4"))
        )

    def our_processor(self, **overrides):
        spec = read_spec(Config.of_model(self.folder))
        return ImageProcessor(spec.vision, self.folder, Tokenizer(self.folder), overrides)

    def inputs(self, text, images):
        """What transformers' processor gives its model, less the masks of plain text."""
        if not images:
            return dict(self.tokenizer(text, return_tensors="pt", return_attention_mask=False))
        if self.family == "gemma3":
            whole = transformers.Gemma3Processor(self.pixels, self.tokenizer, image_seq_length=36)
        elif self.family == "idefics3":
            whole = transformers.Idefics3Processor(self.pixels, self.tokenizer, image_seq_len=16)
        else:
            return self._inputs_by_hand(text, images)
        inputs = whole(text=[text], images=[images], return_tensors="pt")
        return {key: value for key, value in inputs.items() if key != "attention_mask"}

    def _inputs_by_hand(self, text, images):
        """The whole processors of these need torchvision, so only their pixels' parts run."""
        if self.family == "gemma4":
            inputs = self.pixels(images, return_tensors="pt")
            placeholder, counts = self.mark, inputs.pop("num_soft_tokens_per_image").tolist()
            written = [f"<start_of_image>{placeholder * n}<end_of_image>" for n in counts]
        elif self.family == "mistral3":
            inputs = self.pixels(images, patch_size=8, return_tensors="pt")
            placeholder, grids = "[IMG]", inputs["image_sizes"] // 8
            written = [
                "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"
                for rows, columns in grids.tolist()
            ]
        else:
            inputs = self.pixels(images, return_tensors="pt")
            placeholder, counts = "<|image_pad|>", inputs["image_grid_thw"].prod(1) // 4
            written = [placeholder * count for count in counts.tolist()]
        text = text.replace(placeholder, "{}").format(*written)
        inputs = {**inputs, **self.inputs(text, [])}
        if self.family != "mistral3":
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == ID(placeholder)).int()
        return inputs


def _image_processor(family):
    if family == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    if family == "gemma4":
        return transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 67}, "max_image_size": {"longest_edge": 34}}
        return transformers.Idefics3ImageProcessorPil(**sizes)
    if family == "mistral3":
        return transformers.PixtralImageProcessorPil(size={"longest_edge": 72}, patch_size=4)
    size = {"shortest_edge": 4 * 64, "longest_edge": 80 * 64}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)

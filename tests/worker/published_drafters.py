"""Tiny random drafters, built and saved by their makers' packages, and what those make of a text.

Each `logits` takes the target's states and one pass's position and tokens, with the earlier passes
of the same step, and gives a row for each guess.
"""

import json
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.parity.support import add_noise

VOCAB, HIDDEN, DEPTH, BLOCK, MASK = 40, 32, 6, 4, 39
SHORT = torch.arange(VOCAB)[torch.arange(VOCAB) % 5 != 2]
LAYERS = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 20}
WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
}


class Text(NamedTuple):
    tokens: torch.Tensor  # [1, length]
    streams: tuple[torch.Tensor, ...]  # entering each of the target's layers


def small_model(folder, target):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LAYERS)).eval()
    add_noise(model)
    model.save_pretrained(folder)

    def logits(text, position, tokens):
        given = torch.cat([text.tokens[:, :position], torch.tensor([tokens])], dim=1)
        return model(given).logits[0, -1:]

    return logits


def z_lab(folder, target, own=None, **layers):
    package = pytest.importorskip("dflash.model")
    own = {"block_size": BLOCK, "mask_token_id": MASK, **(own or {})}
    config = transformers.Qwen3Config(**LAYERS, **layers, num_target_layers=DEPTH)
    config.dflash_config, is_second = own, "selector_rank" in own
    model = (package.DFlash2DraftModel if is_second else package.DFlashDraftModel)(config).eval()
    add_noise(model)
    model.save_pretrained(folder)
    stored = {k.replace("codebook.weight", "codebook"): v for k, v in model.state_dict().items()}
    save_file(stored, folder / "model.safetensors")

    def logits(text, position, tokens):
        block = torch.tensor([tokens[:1] + [MASK] * (len(tokens) - 1)])
        hidden = model(
            torch.arange(position + len(tokens))[None],
            noise_embedding=target.model.embed_tokens(block) * own.get("input_embedding_scale", 1),
            target_hidden=package.extract_context_feature(text.streams, model.target_layer_ids)[
                :, :position
            ],
        )[:, 1:]
        if not is_second:
            return model.compute_logits(hidden, target.lm_head)[0]
        # It gives its selector's scores only as chances, along the path that it draws.
        with mock.patch.object(package, "_sample_probs", lambda chances: chances.argmax(-1)):
            _, candidates, chances = model.propose(hidden, block[:, 0], target.lm_head, 1.0)
        return _spread(chances[0].log(), candidates[0])

    return logits


def speculators_dflash(folder, target, is_second=False, **fields):
    package = pytest.importorskip(
        "speculators.models.dflash2" if is_second else "speculators.models.dflash"
    )
    name = "DFlash2" if is_second else "DFlash"
    layers = transformers.Qwen3Config(**LAYERS, **WINDOWS | {"sliding_window": 200})
    fields |= {"aux_hidden_state_layer_ids": [4, 1], "mask_token_id": MASK, "block_size": BLOCK}
    model = _speculator(package, name, folder, target, layers, fields)

    def logits(text, position, tokens):
        padded = torch.nn.functional.pad
        streams = padded(torch.cat([text.streams[4], text.streams[1]], 2), (0, 0, 0, BLOCK))
        ids = padded(text.tokens, (0, BLOCK))
        anchors = (torch.arange(ids.shape[1]) == position)[None]
        hidden, out, *_ = model._backbone_forward(
            streams, ids, anchors, streams[..., :HIDDEN], ids * 0, max_anchors=1
        )
        guessing = slice(0, -1) if fields.get("sample_from_anchor") else slice(1, None)
        if not is_second:
            return _spread(out[0, guessing], SHORT) if model.use_draft_vocab else out[0, guessing]
        rows, before = [], torch.tensor(tokens[0])
        for own, state in zip(out[0, guessing], hidden[0, guessing], strict=True):
            candidates, scores = model.candidate_selector.select(own, state, before)
            rows.append(_spread(scores[None], candidates))
            before = rows[-1].argmax()
        return torch.cat(rows)

    return logits


def eagle3(folder, target, layer_type="llama", unwrapped=False, **fields):
    package = pytest.importorskip("speculators.models.eagle3")
    layers = transformers.AutoConfig.for_model(layer_type, **LAYERS | {"num_hidden_layers": 1})
    model = _speculator(package, "Eagle3", folder, target, layers, fields)
    taps = fields.get("eagle_aux_hidden_state_layer_ids", [2, DEPTH // 2, DEPTH - 3])
    if unwrapped:  # as EAGLE's own trainer saves it, here with an embedding of its own
        model.embed_tokens.weight.data = torch.randn(VOCAB, HIDDEN)
        stored = {k.replace("layers.0", "midlayer"): v for k, v in model.state_dict().items()}
        (folder / "model.safetensors").unlink()
        torch.save(stored, folder / "pytorch_model.bin")
        config = layers.to_dict() | {"draft_vocab_size": len(SHORT)}
        (folder / "config.json").write_text(json.dumps(config))

    def logits(text, position, tokens):
        """Its training pass feeds each row its own state back, beside the text's next token."""
        ids = torch.cat([text.tokens[:, 1 : position + 1], torch.tensor([tokens])], dim=1)
        streams = torch.cat([text.streams[tap] for tap in taps], 2)[:, : position + 1]
        streams = torch.nn.functional.pad(streams, (0, 0, 0, len(tokens) - 1))
        seen = []
        with model.lm_head.register_forward_hook(lambda *call: seen.append(call[2])):
            model(streams, ids, ids * 0, ttt_steps=len(tokens))
        out = seen[-1][:, position]
        return _spread(out, SHORT) if model.use_draft_vocab else out

    return logits


def _speculator(package, name, folder, target, layers, fields):
    layers._attn_implementation = "eager"
    config = getattr(package, f"{name}SpeculatorConfig")(
        transformer_layer_config=layers, **{"draft_vocab_size": VOCAB} | fields
    )
    model = getattr(package, f"{name}DraftModel")(config).eval()
    add_noise(model)
    model.embed_tokens.weight.data = target.model.embed_tokens.weight.data.clone()
    if model.use_draft_vocab:
        is_held = torch.isin(torch.arange(VOCAB), SHORT)
        model.load_vocab_mappings(is_held, SHORT - torch.arange(len(SHORT)))
    elif name != "Eagle3":
        model.lm_head.weight.data = target.lm_head.weight.data.clone()
    model.save_pretrained(folder)
    return model


def _spread(logits, tokens):
    return torch.full((len(logits), VOCAB), -torch.inf).scatter(1, tokens.expand_as(logits), logits)

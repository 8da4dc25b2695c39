"""A real model, with weights set by hand, that answers a cue in its prompt with a script.

Attention is uniform, and carries a trace of each cue to the last position, where the latest
script among them starts. Each token of a script then predicts the next.
"""

import itertools
import json

import tokenizers
import torch
from safetensors.torch import save_file

END = "<|im_end|>"
CONTEXT = 4096
_HIDDEN, _HEAD = 256, 32


def cue(name):
    return f"<cue:{name}>"


def write_tokenizer(folder, special=(), plain=(), pieces=()):
    """One token for each byte, marker and piece. No text is ever encoded into a piece."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spellings = [bytes_.pre_tokenize_str(piece)[0][0] for piece in pieces]
    vocabulary = {name: id for id, name in enumerate([*sorted(bytes_.alphabet()), *spellings])}
    assert len(vocabulary) == 256 + len(pieces), "each piece must be unique, and not one byte"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END, *special])
    tokenizer.add_tokens(list(plain))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return tokenizer


def write_scripted_model(folder, template, scripts, special=(), plain=()):
    """`scripts` maps the name of a cue to the pieces of its answer."""
    pieces = [p for script in scripts.values() for p in script if p not in (*special, *plain)]
    tokenizer = write_tokenizer(folder, [*special, *map(cue, scripts)], plain, pieces)
    ids = {piece: 256 + index for index, piece in enumerate(pieces)}
    size = tokenizer.get_vocab_size()
    embedding, head = torch.zeros(size, _HIDDEN), torch.zeros(size, _HIDDEN)
    values, output = torch.zeros(_HEAD, _HIDDEN), torch.zeros(_HIDDEN, _HEAD)
    dimensions = itertools.count()
    for index, (name, script) in enumerate(scripts.items()):
        own, trace = next(dimensions), next(dimensions)
        embedding[tokenizer.token_to_id(cue(name)), own] = values[index, own] = 1
        output[trace, index] = 1e-3 * (1 + index)
        before = trace
        for piece in script:
            token = ids.get(piece) or tokenizer.token_to_id(piece)
            head[token, before] = 30
            before = next(dimensions)
            embedding[token, before] = 1
        head[tokenizer.token_to_id(END), before] = 30

    layer = {
        "self_attn.q_proj": torch.zeros(_HEAD, _HIDDEN),
        "self_attn.k_proj": torch.zeros(_HEAD, _HIDDEN),
        "self_attn.v_proj": values,
        "self_attn.o_proj": output,
        **{f"mlp.{name}_proj": torch.zeros(_HIDDEN, _HIDDEN) for name in ("gate", "up", "down")},
        **{f"{name}_layernorm": torch.ones(_HIDDEN) for name in ("input", "post_attention")},
    }
    weights = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": torch.ones(_HIDDEN), "lm_head": head}
    save_file(
        {f"{name}.weight": one for name, one in weights.items()}, folder / "model.safetensors"
    )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": _HIDDEN,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": _HEAD,
        "rms_norm_eps": 1e-20,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id(END),
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)

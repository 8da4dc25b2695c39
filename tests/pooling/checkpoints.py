"""Tiny checkpoints with a tokenizer of whole words, in sentence-transformers' layout."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "yes", "no", *(f"w{n}" for n in range(58))]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.2,
}
PAIR_TEMPLATE = "{% for m in messages %}w0 {{ m.content }} {% endfor %}w1 w2"


def text(length, seed=0):
    return " ".join(f"w{(seed + 7 * n) % 58}" for n in range(length))


def write_tokenizer(folder, single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1"):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *modules, transformer=None, **pipeline):
    """Each module is its class and its config."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", entries)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", pipeline)

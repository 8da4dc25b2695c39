"""Write a Llama shape to disk, with random weights and a made-up tokenizer.

python benchmarks/random_checkpoint.py benchmarks/shapes/llama-3.1-8b FOLDER
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from servers import write_model

_DRAWN = 1 << 26  # values, which then repeat


def write_checkpoint(shape: Path, folder: Path) -> None:
    config = json.loads((shape / "config.json").read_text())
    if config["model_type"] != "llama":
        raise SystemExit(f"{shape} is not a Llama, and only those can be written.")
    write_model(shape, folder)
    # Or transformers, and so vLLM, would take the tokenizer for Llama's own.
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    hidden, width, vocabulary = (
        config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab")
    )
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    ends = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (hidden, hidden)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, hidden)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (width, hidden)),
        "mlp.down_proj": (hidden, width),
    }
    files = [ends | {"model.norm": (hidden,)}] + [
        {f"model.layers.{index}.{name}": size for name, size in layer.items()}
        for index in range(config["num_hidden_layers"])
    ]
    noise, index = (torch.randn(_DRAWN) * 0.02).bfloat16(), {}
    for number, sizes in enumerate(files):
        tensors, file = {}, f"model-{number:05}.safetensors"
        for name, size in sizes.items():
            own = tensors[f"{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)
            for part in own.view(-1).split(_DRAWN // 2) if len(size) > 1 else ():
                part.copy_(noise[torch.randint(_DRAWN // 2, ()) :][: len(part)])
        save_file(tensors, folder / file)
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=Path)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    write_checkpoint(given.shape, given.folder)

"""Writes a Llama shape as a Q4_K_M GGUF file that takes no disk space, for --load-format dummy.

    python benchmarks/sparse_gguf.py benchmarks/shapes/llama-3.1-8b /tmp/llama-Q4_K_M.gguf

Each tensor has the type that llama-quantize would give it. The weights are a hole in the file, and
there is no tokenizer.
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inspan.checkpoint.ggml import BLOCKS, TYPE_NAMES

_ALIGNMENT = 32
_TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}


def write_sparse_gguf(shape_folder: Path, path: Path) -> Path:
    config = json.loads((shape_folder / "config.json").read_text())
    values = _metadata(config)
    divisors = _rope_divisors(config)
    tensors = [("rope_freqs", "F32", [len(divisors)]), *_tensors(config)]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    header += b"".join(_string(key) + _value(value) for key, value in values.items())
    end = 0
    for name, dtype, shape in tensors:
        place = (len(shape), *shape[::-1], _TYPE_NUMBERS[dtype], end)
        header += _string(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", *place)
        end += math.prod(shape) // BLOCKS[dtype].values * BLOCKS[dtype].bytes
        end += -end % _ALIGNMENT
    header += bytes(-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(header + struct.pack(f"<{len(divisors)}f", *divisors))
        file.truncate(len(header) + end)
    return path


def _metadata(config: dict[str, Any]) -> dict[str, str | int | float]:
    return {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }


def _tensors(config: dict[str, Any]) -> Iterator[tuple[str, str, list[int]]]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    kv_size = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layers = config["num_hidden_layers"]
    yield "token_embd", "Q4_K", [config["vocab_size"], hidden]
    yield "output_norm", "F32", [hidden]
    yield "output", "Q6_K", [config["vocab_size"], hidden]
    for layer in range(layers):
        # More bits for the first and the last eighth of the layers, and every third between.
        is_finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        varying = "Q6_K" if is_finer else "Q4_K"
        yield f"blk.{layer}.attn_norm", "F32", [hidden]
        yield f"blk.{layer}.attn_q", "Q4_K", [hidden, hidden]
        yield f"blk.{layer}.attn_k", "Q4_K", [kv_size, hidden]
        yield f"blk.{layer}.attn_v", varying, [kv_size, hidden]
        yield f"blk.{layer}.attn_output", "Q4_K", [hidden, hidden]
        yield f"blk.{layer}.ffn_norm", "F32", [hidden]
        yield f"blk.{layer}.ffn_gate", "Q4_K", [width, hidden]
        yield f"blk.{layer}.ffn_up", "Q4_K", [width, hidden]
        yield f"blk.{layer}.ffn_down", varying, [hidden, width]


def _rope_divisors(config: dict[str, Any]) -> list[float]:
    rope, head_size = config["rope_scaling"], config["hidden_size"] // config["num_attention_heads"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    divisors = []
    for index in range(0, head_size, 2):
        period = math.tau * config["rope_theta"] ** (index / head_size)
        turns = rope["original_max_position_embeddings"] / period
        kept = min(max((turns - low) / (high - low), 0), 1)
        divisors.append(1 / ((1 - kept) / rope["factor"] + kept))
    return divisors


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: str | int | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with the config.json of a Llama 3.1")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    write_sparse_gguf(arguments.shape, arguments.output)

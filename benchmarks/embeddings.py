"""Embed the same texts with `LLM.embed` and with sentence-transformers, and print JSON lines.

python benchmarks/embeddings.py minilm base [--device cpu] [--texts N]

A model is one of SHAPES, which gets random weights, or a folder or hub name. Both sides go from
strings to one NumPy array, in float32 on a CPU and float16 on a GPU. sentence-transformers is
timed at two batch sizes, and the faster counts. `as_lists` ends with lists of floats instead.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from inspan import LLM

SHAPES = {  # hidden size and layers, as in all-MiniLM-L6-v2 and bge-base
    "minilm": (384, 6),
    "base": (768, 12),
}
WORDS = [a + b + c for a, b, c in itertools.product("bcdfghlmnprstw", "aeiou", "bdgmnprt")]
BATCH_SIZES = (32, 256)


def write_random_model(folder: Path, hidden: int, layers: int) -> None:
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=hidden,
        num_hidden_layers=layers,
        intermediate_size=4 * hidden,
    )
    transformers.BertModel(config).save_pretrained(folder)


def least_seconds(work: Callable[[list[str]], Any], texts: list[str], repeats: int) -> float:
    work(texts[:64])
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work(texts)
        times.append(time.perf_counter() - start)
    return min(times)


def as_array(llm: LLM, texts: list[str]) -> Any:
    results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
    return np.array([result.outputs.array for result in results])


def as_lists(llm: LLM, texts: list[str]) -> list[list[float]]:
    results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
    return [result.outputs.embedding for result in results]


def compare(model: str, device: str, count: int, repeats: int) -> dict[str, Any]:
    rng, dtype = random.Random(0), "float32" if device == "cpu" else "float16"
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(8, 120))) for _ in range(count)]
    with LLM(model, dtype=dtype) as llm:
        embed = partial(as_array, llm)
        seconds = least_seconds(embed, texts, repeats)
        list_seconds = least_seconds(partial(as_lists, llm), texts, 1)
        one_seconds = least_seconds(embed, texts[:1], 20)
        ours = embed(texts[:64])
    peer = SentenceTransformer(model, device=device, model_kwargs={"dtype": dtype})
    peers = {
        size: count / least_seconds(partial(peer.encode, batch_size=size), texts, repeats)
        for size in BATCH_SIZES
    }
    return {
        "texts_a_second": round(count / seconds),
        "as_lists": round(count / list_seconds),
        "peer_by_batch_size": {size: round(rate) for size, rate in peers.items()},
        "ratio": round(count / seconds / max(peers.values()), 2),
        "one_text_ms": round(one_seconds * 1000, 2),
        "peer_one_text_ms": round(least_seconds(peer.encode, texts[:1], 20) * 1000, 2),
        "largest_difference": float(np.abs(ours - peer.encode(texts[:64])).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--texts", type=int, help="Default: 512 on a CPU, and 8192 on a GPU.")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    count = arguments.texts or (512 if arguments.device == "cpu" else 8192)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            if name in SHAPES:
                torch.manual_seed(0)
                write_random_model(Path(folder), *SHAPES[name])
            model = folder if name in SHAPES else name
            figures = compare(model, arguments.device, count, arguments.repeats)
        print(json.dumps({"model": name, "device": arguments.device} | figures), flush=True)


if __name__ == "__main__":
    main()

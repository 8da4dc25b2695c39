"""SmolLM2 in each weight format on the CPU: memory, agreement with transformers, and speed.

python -m benchmarks.quantised [--text BOOK] [--measure memory ...] [--formats AWQ Q4_K_M ...]

GGUF formats need llama-quantize on the PATH. The others are rounded to nearest by the tests'
writers, so a calibrated AWQ or GPTQ checkpoint has a lower perplexity than is shown here.
"""

import argparse
import math
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from inspan import LLM, SamplingParams
from inspan.checkpoint.gguf.sets import is_gguf
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.quantisation import read_scheme
from inspan.families import read_spec
from inspan.kernels.suite import REFERENCE
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.scratch import release_scratch, trimming
from tests.loading import writers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL, WHILE_LOADING = "bf16", "fp8 while loading"
SAFETENSORS = [
    *("fp8 tensor", "fp8 block", "compressed fp8 channel", "AWQ"),
    *("GPTQ", "GPTQ act-order", "GPTQ 8", "W4A16", "W8A16"),
]
GGUF = ["Q8_0", "Q5_1", "Q4_0", "Q6_K", "Q4_K_M", "Q2_K", "IQ4_XS"]
TOLERANCE, MEMORY_ALLOWANCE = 5e-3, 1.1
PASSAGES, PASSAGE_TOKENS, DECODED_TOKENS = 4, 512, 128
HEADINGS = {
    "memory": ["File, MB", "Weights, MB", "Resident, MB", "Peak, MB"],
    "agreement": ["Error, 1 rank", "Error, 2 ranks"],
    "perplexity": ["Perplexity"],
    "speed": ["Tokens/s"],
}


class Case(NamedTuple):
    model: Path
    reference: Callable[[], Any]  # transformers' model with the unpacked weights
    quantization: str | None = None

    def engine(self, **settings: Any) -> LLM:
        limits = {"max_model_len": 1024, "num_gpu_blocks_override": 256, "speculation": False}
        return LLM(self.model, quantization=self.quantization, **limits, **settings)


def load_reference(folder: Path) -> Any:
    import transformers  # which the process that measures memory can do without

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_case(name: str, original: Path, folder: Path) -> Case:
    if name == ORIGINAL:
        return Case(original, partial(load_reference, original))
    if name in GGUF:
        from tests.checkpoint import gguf_files

        source, path = unquantised_gguf(original, folder.parent), folder / "model.gguf"
        gguf_files.run("llama-quantize", source, path, name, 1)
        return Case(path, partial(gguf_files.unpacked_model, source.parent, path))
    config, writer = writers.FORMATS["compressed fp8 channel" if name == WHILE_LOADING else name]
    packed, unpacked = writers.quantise(original, folder, config, writer)
    if name == WHILE_LOADING:
        return Case(original, partial(load_reference, unpacked), "fp8")
    return Case(packed, partial(load_reference, unpacked))


@cache
def unquantised_gguf(original: Path, scratch: Path) -> Path:
    from tests.checkpoint import gguf_files

    folder = scratch / "float32"
    load_reference(original).save_pretrained(folder)
    tokenizer = (original / "tokenizer.json").read_text()
    vocabulary = gguf_files.byte_level_vocabulary(tokenizer, "smollm")
    return Path(gguf_files.convert(folder, folder / "model.gguf", vocabulary))


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{key}:\s+(\d+) kB", lines)[0]) * 1024


def _load(path: Path, quantization: str | None) -> tuple[int, int, int]:
    """The weights' bytes, and how far the process grows: in the end, and at its peak."""
    config = open_checkpoint(path).config()
    spec = replace(read_spec(config), quantisation=read_scheme(config, quantization, is_gguf(path)))
    source, sizes = CheckpointWeights.of_model(path, spec), []
    source.on_bytes = trimming(sizes.append)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status("RssAnon")
    weights = Weights(source, torch.bfloat16, torch.device("cpu"))
    decoder = Decoder(spec, REFERENCE, weights, 16, torch.bfloat16)
    peak = _status("VmHWM") - _status("RssFile") - before
    del source, weights
    release_scratch(torch.device("cpu"))
    resident = _status("RssAnon") - before
    del decoder
    return sum(sizes), resident, peak


def memory(case: Case) -> tuple[list[str], bool]:
    size = (case.model if case.model.is_file() else case.model / "model.safetensors").stat().st_size
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        weights, resident, peak = pool.apply(_load, (case.model, case.quantization))
    tensors = open_checkpoint(case.model).tensors().values()
    limit, largest = MEMORY_ALLOWANCE * size, max(tensor.size for tensor in tensors)
    cells = [f"{count / 1e6:.0f}" for count in (size, weights, resident, peak)]
    return cells, resident <= limit and peak <= limit + largest


@torch.inference_mode()
def agreement(case: Case) -> tuple[list[str], bool]:
    """The largest difference among the five likeliest tokens' log-probabilities."""
    reference, errors = case.reference(), []
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)
    for ranks in (1, 2):
        with case.engine(dtype="float32", tensor_parallel_size=ranks, transport="shm") as llm:
            (result,) = llm.generate("The lighthouse keeper wrote in his log every night:", params)
        (output,) = result.outputs
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        expected = reference(tokens).logits[0, -len(output.token_ids) :].log_softmax(1)
        rows = zip(expected.tolist(), output.logprobs, strict=True)
        errors.append(max(abs(row[t] - s.logprob) for row, own in rows for t, s in own.items()))
    return [f"{error:.0e}" for error in errors], max(errors) <= TOLERANCE


def perplexity(case: Case, passages: list[list[int]]) -> tuple[list[str], bool]:
    with case.engine(dtype="float32") as llm:
        results = llm.generate(passages, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        scores[token].logprob
        for result in results
        for token, scores in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
        if scores
    ]
    return [f"{math.exp(-statistics.fmean(logprobs)):.2f}"], True


def speed(case: Case) -> tuple[list[str], bool]:
    params, rates = SamplingParams(temperature=0, max_tokens=DECODED_TOKENS, ignore_eos=True), []
    with case.engine(dtype="bfloat16") as llm:
        for _ in range(3):
            start = time.perf_counter()
            llm.generate("Once", params)
            rates.append(DECODED_TOKENS / (time.perf_counter() - start))
    return [f"{statistics.median(rates):.0f}"], True


def read_passages(book: Path, original: Path) -> list[list[int]]:
    """Spread evenly through the book, with its lines joined."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json"))
    tokens = tokenizer.encode(" ".join(book.read_text().split())).ids
    starts = (len(tokens) * (index + 1) // (PASSAGES + 1) for index in range(PASSAGES))
    return [tokens[start : start + PASSAGE_TOKENS] for start in starts]


def main() -> int:
    formats = [
        ORIGINAL,
        WHILE_LOADING,
        *SAFETENSORS,
        *(GGUF if shutil.which("llama-quantize") else []),
    ]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a book in plain text, for perplexity")
    parser.add_argument("--measure", nargs="+", choices=HEADINGS, default=list(HEADINGS))
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats, metavar="NAME")
    args = parser.parse_args()
    if "perplexity" in args.measure and not args.text:
        parser.error("perplexity needs --text; or leave it out of --measure")

    original = locate(MODEL, None)
    fetch_weights(MODEL, original)
    passages = read_passages(args.text, original) if args.text else []
    measures = {"memory": memory, "agreement": agreement, "speed": speed}
    measures["perplexity"] = partial(perplexity, passages=passages)
    headings = ["Format", *(heading for name in args.measure for heading in HEADINGS[name])]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.formats:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                case, row = write_case(name, original, Path(folder)), [name]
                for measure in args.measure:
                    cells, is_met = measures[measure](case)
                    row += cells
                    missed += [] if is_met else [f"{name}: {measure}"]
            print(f"| {' | '.join(row)} |", flush=True)
    if missed:
        print(f"Missed: {'; '.join(missed)}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())

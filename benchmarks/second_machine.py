"""What a second CPU host adds, and what uneven cuts add where the two differ. Needs four cores.

python benchmarks/second_machine.py benchmarks/shapes/qwen3-1.7b

With root and `ip`, the hosts are network namespaces. Without, they meet on loopback.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hosts import namespaces, on_hosts

from inspan import LLM, SamplingParams

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EVEN = {"tensor_split": [1, 1]}
# Requests, the tokens of each prompt and of each reply, and runs.
WORKLOADS = {"single": (1, 1, 12, 3), "streams32": (32, 1, 4, 2), "prompt512": (1, 512, 1, 1)}
SETTINGS = {
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_batched_tokens": 128,  # so that a pipeline has several steps of one prompt in flight
    "speculation": False,
}
_WRITE_WEIGHTS = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
noise = (torch.randn(1 << 20) * 0.02).bfloat16()
model.to_empty(device="cpu").tie_weights()
for weight in model.parameters():
    weight.data.view(-1)[:] = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()]
model.save_pretrained(sys.argv[2])
"""


class Row(NamedTuple):
    name: str
    cores: list[list[int]]  # of each host, among the four
    settings: dict[str, Any]
    delay_ms: float = 0


ROWS = [
    Row("one", [[0]], {}),
    *(
        Row(f"{name}-{delay:g}ms", [[0], [2]], layout, delay)
        for name, layout in (("tp", TENSOR), ("pp", PIPELINE))
        for delay in (0, 0.1, 1)
    ),
    *(
        Row(f"{name}-3+1-{cut}", [[0, 1, 2], [3]], layout | split)
        for name, layout in (("tp", TENSOR), ("pp", PIPELINE))
        for cut, split in (("even", EVEN), ("chosen", {}))
    ),
]


def measure(folder: str, row: Row, networks: Sequence[int], cores: Sequence[int]) -> dict[str, Any]:
    """Tokens a second in the best run, and what both hosts send in a step."""
    own = [[cores[at % len(cores)] for at in host] for host in row.cores]
    os.sched_setaffinity(0, [cores[1 % len(cores)]])  # the front and the engine
    settings = SETTINGS | row.settings | ({"transport": "tcp"} if len(own) > 1 else {})
    figures: dict[str, Any] = {"row": row.name}
    draw = random.Random(0)
    with (
        on_hosts(networks, own, row.delay_ms / 1000, cores[-1]) as counts,
        LLM(folder, **settings) as llm,
    ):

        def seconds(requests: int, prompt: int, reply: int, **sampling: float) -> float:
            prompts = [draw.choices(range(256), k=prompt) for _ in range(requests)]
            sampling = sampling or {"temperature": 0}
            params = SamplingParams(max_tokens=reply, ignore_eos=True, **sampling)
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            return time.perf_counter() - start

        def sent(steps: int, *workload: int, **sampling: float) -> tuple[float, list[float]]:
            before = counts.tolist()
            taken = seconds(*workload, **sampling)
            after = [now - then for now, then in zip(counts, before, strict=True)]
            return taken, [sum(after[0::2]) / steps, sum(after[1::2]) / steps]

        figures["top_p_sends"] = sent(2, 1, 1, 2, temperature=1, top_p=0.9)[1]
        for name, (requests, prompt, reply, runs) in WORKLOADS.items():
            steps = reply - 1 - (-prompt // SETTINGS["max_num_batched_tokens"])
            taken, sends = min(sent(steps, requests, prompt, reply) for _ in range(runs))
            figures[name] = round(requests * (prompt + reply - 1) / taken, 2)
            figures[f"{name}_sends"] = sends
        workers = llm._front.replicas[0].ready.workers
        figures["weight_bytes"] = [worker.weight_bytes for worker in workers]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--only", nargs="+", choices=[row.name for row in ROWS])
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = "-1"
    cores = sorted(os.sched_getaffinity(0))[:4]
    if len(cores) < 4:
        print(f"With {len(cores)} cores the hosts share them, so the times mean nothing.")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        subprocess.run([sys.executable, "-c", _WRITE_WEIGHTS, given.model, folder], check=True)
        try:
            networks = stack.enter_context(namespaces())
            print("The hosts are network namespaces, joined by a veth pair.", flush=True)
        except (OSError, subprocess.SubprocessError) as error:
            networks = []
            print(f"The hosts meet on loopback, since namespaces failed: {error}", flush=True)
        for row in ROWS:
            if row.name in (given.only or [row.name]):
                print(json.dumps(measure(folder, row, networks, cores)), flush=True)


if __name__ == "__main__":
    main()

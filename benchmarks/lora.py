"""Time workloads with and without LoRA adapters on one engine, and print one JSON line for each.

python -m benchmarks.lora benchmarks/shapes/llama-3.1-8b [--adapters 8] [--rank 16]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.offline import WORKLOADS, Subject, Workload
from inspan import LoRARequest
from inspan.core.settings import Settings
from inspan.families.lora_targets import lora_targets
from inspan.front.model.served_model import spec_of_config


def write_adapters(model: str, folder: Path, count: int, rank: int) -> list[LoRARequest]:
    """On every projection. They differ in alpha alone, which is enough for a slot of their own."""
    targets = lora_targets(spec_of_config(Settings(model=model), Path(model)))
    values = np.random.default_rng(0).normal(0, 0.01, 1 << 24).astype(np.float16)
    tensors = {
        f"base_model.model.{name}.lora_{which}.weight": values[: np.prod(shape)].reshape(shape)
        for name, (_, _, (outputs, inputs)) in targets.items()
        for which, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]
    }
    save_file(tensors, folder / "weights")
    requests = [LoRARequest(str(n), n, str(folder / str(n))) for n in range(1, count + 1)]
    for request in requests:
        (own := Path(request.lora_path)).mkdir()
        (own / "adapter_model.safetensors").symlink_to(folder / "weights")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": request.lora_int_id}
        (own / "adapter_config.json").write_text(json.dumps(config))
    return requests


def measure(model: str, names: list[str], loras: list[LoRARequest], rank: int) -> None:
    start = time.perf_counter()
    settings = {"enable_lora": True, "max_loras": len(loras), "max_lora_rank": rank}
    subject = Subject("inspan", model, settings)
    print(json.dumps({"ready_s": round(time.perf_counter() - start, 1)}), flush=True)
    subject.seconds(Workload([(256, 16)] * 32, 1))
    firsts = [subject.seconds(Workload([(16, 1)], 1, lora_request=one)) for one in loras]
    print(json.dumps({"first_use_ms": round(1000 * np.median(firsts))}), flush=True)
    for name in names:
        plain = WORKLOADS[name]
        each = [loras[index % len(loras)] for index in range(len(plain.requests))]
        without, adapted = map(subject.seconds, [plain, plain._replace(lora_request=each)])
        figures = {"plain_s": without, "adapted_s": adapted, "share": without / adapted}
        print(json.dumps({name: {key: round(value, 3) for key, value in figures.items()}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    usual = ["batch64", "single", "prefill8k"]
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=usual)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loras = write_adapters(given.model, Path(folder), given.adapters, given.rank)
        measure(given.model, given.only, loras, given.rank)

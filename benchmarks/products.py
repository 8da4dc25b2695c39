"""The time of one layer's matrix products on a GPU, by weight format and number of rows.

python -m benchmarks.products [--formats AWQ ...] [--rows 1 8 ...]

The norms and activations between the products are included, and attention is not.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.norm import Norm
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.suite import TRITON
from inspan.kernels.toolchain import compiling_only
from tests.kernels.packings import FORMS, random_packed

HIDDEN, WIDTH, HEADS = 4096, 14336, 6144  # Llama-3.1-8B
EXPERTS, ACTIVE, EXPERT_WIDTH = 32, 4, 2880  # gpt-oss-20b
LAYERS = 4  # enough that no weights stay in a card's cache
FORMATS = ["16 bits", "AWQ", "Q4_K", "Q6_K", "Q8_0", "MXFP4", "fp8", "MXFP4 experts"]
FORMATS += ["IQ4_XS", "IQ3_S", "IQ2_S", "IQ2_XXS", "IQ1_M", "IQ1_S"]
Layer = Callable[[Tensor, Tensor | None], Tensor | None]  # takes and gives what is yet to be added


def matrix(name: str, dtype: torch.dtype, *shape: int) -> Matrix:
    if name in FORMS:
        return random_packed(name, *shape, device="cuda")
    return torch.randn(shape, dtype=dtype, device="cuda") * shape[-1] ** -0.5


def dense_layer(name: str, dtype: torch.dtype) -> Layer:
    shapes = (HEADS, HIDDEN), (HIDDEN, HIDDEN), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    qkv, output, gate_up, down = (matrix(name, dtype, *shape) for shape in shapes)
    norm = Norm(torch.ones(HIDDEN, dtype=dtype, device="cuda"), 1e-5)

    def run(stream: Tensor, pending: Tensor | None) -> Tensor | None:
        for reader, writer in (qkv, output), (gate_up, down):
            gated, shape = reader is gate_up, (len(stream), writer.shape[1])
            if len(stream) == 1:
                inner = TRITON.fused_product(stream, reader, None, norm, gated)
                TRITON.fused_product(inner[:, : shape[1]], writer, None, add_to=stream)
            else:
                inner = TRITON.product(TRITON.add_norm(stream, pending, norm), reader, None, gated)
                inner = inner.flatten()[: shape[0] * shape[1]].view(shape)
                pending = TRITON.product(inner, writer, None, in_parts=True)
        return pending

    return run


def expert_layer(name: str, dtype: torch.dtype) -> Layer:
    gate_up, down = (matrix(name, dtype, EXPERTS, n * EXPERT_WIDTH, EXPERT_WIDTH) for n in (2, 1))
    layer = Experts(gate_up, down, Routing(ACTIVE, True, 0, EXPERTS))
    logits = torch.randn(1 << 13, EXPERTS, device="cuda")

    def run(stream: Tensor, pending: Tensor | None) -> None:
        TRITON.mix_experts(stream, logits[: len(stream)], layer, None, None, None)

    return run


def run_layers(layers: list[Layer], stream: Tensor) -> None:
    pending = None
    for layer in layers * 2:
        pending = layer(stream, pending)


def microseconds(run: Callable[[], object]) -> float:
    run()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # which keeps the card busy while the next is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=FORMATS, help=", ".join(FORMATS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 8, 16, 32, 64, 128])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    torch.manual_seed(0)
    print(f"µs a layer on {torch.cuda.get_device_name()}\n")
    print(f"| Rows | {' | '.join(map(str, args.rows))} |\n|{'---|' * (len(args.rows) + 1)}")
    for name in args.formats:
        is_dense = not name.endswith(" experts")
        make, width = (dense_layer, HIDDEN) if is_dense else (expert_layer, EXPERT_WIDTH)
        layers = [make(name.removesuffix(" experts"), dtype) for _ in range(LAYERS)]
        streams = [torch.randn(rows, width, dtype=dtype, device="cuda") for rows in args.rows]
        with compiling_only(lambda *_: None):
            for stream in streams:
                run_layers(layers, stream)
        times = [microseconds(partial(run_layers, layers, stream)) for stream in streams]
        cells = " | ".join(f"{time / LAYERS / 2:.1f}" for time in times)
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

from inspan.kernels.linear.low_rank import AdapterTiles, LowRank
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints


def launch_llama():
    for tokens, tile, rank, sizes in [
        (64, 16, 16, (4096, 1024, 1024)),
        (2048, 64, 64, (14336,) * 2),
    ]:
        factors = LowRank(halves(8, len(sizes), rank, 4096), halves(8, sum(sizes), rank), sizes)
        x, out = halves(tokens, 4096), halves(tokens, sum(sizes))
        TRITON.add_low_rank(
            x, out, factors, AdapterTiles(ints(40, 2 + tile)), len(sizes) == 2, None
        )


CASES = {"LoRA on Llama-3.1-8B": launch_llama}

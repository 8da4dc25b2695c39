import torch

from inspan.core.model.speculation import Lookup
from inspan.kernels.embed import Extras
from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.norm import Norm
from inspan.kernels.sampling.lookup import TokenPages
from inspan.kernels.sampling.sample import Draws
from inspan.kernels.step import SlotState
from inspan.kernels.suite import TRITON
from inspan.transport import board_kernel
from tests.kernels.compile_cases import halves, ints
from tests.kernels.steps import make_step


def launch_llama_8b():
    hidden, width, vocab = 4096, 14336, 128256
    norm, token, tokens = Norm(halves(hidden), 1e-5), halves(1, hidden), halves(4, hidden)
    TRITON.embed(ints(4), halves(vocab, hidden), torch.bfloat16)
    TRITON.add_norm(tokens, tokens, norm)
    TRITON.fused_product(token, halves(6144, hidden), halves(6144), norm)
    TRITON.fused_product(token, halves(2 * width, hidden), None, norm, gated=True)
    TRITON.fused_product(halves(1, width), halves(hidden, width), None, add_to=token)
    for count in (4, 128, 448):
        TRITON.product(halves(count, hidden), halves(2 * width, hidden), None, gated=True)
        TRITON.product(halves(count, width), halves(hidden, width), halves(hidden), in_parts=True)
    logits = torch.empty(4, vocab)
    TRITON.apply_penalties(
        logits, ints(4), ints(4), torch.empty(4, 3), ints(4, 8), ints(4, vocab).short()
    )
    TRITON.apply_masks(logits, ints(4), ints(4), ints(4, -(-vocab // 32)))
    TRITON.sample(halves(4, vocab), Draws(ints(4), ints(4), ints(4, 6)), 0)
    step, state = make_step([(0, 9, 1), (1, 0, 3)]), SlotState(ints(4), ints(4, 4), ints(4))
    TRITON.prepare(step, state)
    TRITON.commit(step, ints(4), state)
    TRITON.look_up(step, TokenPages(ints(4, 16), ints(4, 512)), state, Lookup(), ints(4))
    TRITON.map_slots(step, ints(4, 512), 16)


def launch_gemma_4b():
    hidden, width = 2560, 10240
    norm = Norm(halves(hidden), 1e-6, plus_one=True)
    gate_up, tokens = halves(2 * width, hidden), halves(4, hidden)
    TRITON.norm_and_add(tokens, tokens, norm)
    TRITON.fused_product(tokens[:1], gate_up, None, norm, gated=True, activation="gelu_tanh")
    TRITON.product(tokens, gate_up, None, gated=True, activation="gelu_tanh")


def launch_opt():
    hidden, width = 768, 3072
    norm, up = Norm(halves(hidden), 1e-5, bias=halves(hidden)), halves(width, hidden)
    extras = Extras(2.0, halves(2048, hidden), ints(4))
    TRITON.embed(ints(4), halves(50272, hidden), torch.bfloat16, 0, extras)
    TRITON.fused_product(halves(1, hidden), up, halves(width), norm, activation="relu")
    TRITON.product(halves(256, hidden), up, halves(width), activation="relu")


def launch_all_reduce():
    board = torch.empty(2, 2, 16, dtype=torch.int64)
    board_kernel.exchange(halves(4096), None, board, ints(4), 0, 1 << 26)


def launch_experts():
    layer = Experts(halves(128, 1536, 2048), halves(128, 2048, 768), Routing(8, True, 0, 128))
    for tokens in (1, 4, 512, 8192):
        TRITON.mix_experts(halves(tokens, 2048), halves(tokens, 128), layer, ints(tokens), None)


def launch_grouped_routing():
    routing = Routing(8, True, 0, 8, True, torch.empty(256), 8, 4, 2.5)
    layer = Experts(halves(8, 4096, 7168), halves(8, 7168, 2048), routing, shared_gated=False)
    x = halves(1, 7168)
    logits = TRITON.fused_product(x.float(), torch.empty(256, 7168), None)
    TRITON.mix_experts(x, logits, layer, ints(1), x, x)


CASES = {
    "grouped routing": launch_grouped_routing,
    "any all-reduce": launch_all_reduce,
    "Llama 8B, bfloat16": launch_llama_8b,
    "Qwen3 30B experts": launch_experts,
    "Gemma 4B, bfloat16": launch_gemma_4b,
    "OPT, bfloat16": launch_opt,
}

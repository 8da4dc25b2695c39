"""Makes workers draw each token's experts at random, for `benchmarks/offload.py`.

The nth most popular of a layer has a weight of n to the power of minus the skew, which is a
hundredth of the newest prompt's first token. Routers still run, and their scores are dropped.
"""

import sys


def force_routing() -> None:
    import torch

    from inspan.kernels.moe import experts
    from inspan.model.decoder import Decoder
    from inspan.worker.step.runner import Runner

    launch, run_layers, choose = Runner.launch, Decoder.run_layers, experts.choose_experts
    weights: list[torch.Tensor] = []  # logarithms, at an address that graphs keep
    scores: list[torch.Tensor] = []

    def launch_with_skew(runner, plan, *more):
        if plan.admissions:
            count = runner._decoder.spec.layers[-1].feed_forward.count
            ranks = torch.arange(count, 0, -1, device="cuda")  # the cache starts with the rarest
            new = ranks.log() * (-plan.admissions[0].tokens[0] / 100)
            weights[:] = [weights[0].copy_(new) if weights else new]
        return launch(runner, plan, *more)

    def run_with_scores(decoder, step, *more):
        noise = weights[0].new_empty(len(decoder.spec.layers), len(step.tokens), len(weights[0]))
        scores[:] = torch.sub(weights[0], noise.exponential_().log_(), out=noise)
        return run_layers(decoder, step, *more)

    Runner.launch, Decoder.run_layers = launch_with_skew, run_with_scores
    experts.choose_experts = lambda logits, *more: choose(scores.pop()[: len(logits)], *more)


def on_audit(event: str, arguments: tuple[object, ...]) -> None:
    if event == "import" and arguments[0] == "inspan.worker.start.startup":
        force_routing()


if sys.orig_argv[-1] == "inspan.worker":
    sys.addaudithook(on_audit)

"""Checking the engine's log-probabilities against transformers'."""

import torch

from inspan import SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOP = 5


def scored(max_tokens, **changes):
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": TOP} | changes
    return SamplingParams(max_tokens=max_tokens, **settings)


def add_noise(model, is_gain=lambda name: "norm" in name):
    """To every parameter, in values that every dtype holds. Norms' gains stay around one."""
    for name, parameter in model.named_parameters():
        is_vector = parameter.ndim == 1
        spread = 0.2 if is_vector else parameter.shape[-1] ** -0.5
        values = torch.randn(parameter.shape) * spread + (is_vector and is_gain(name))
        parameter.data = values.bfloat16().float()


@torch.inference_mode()
def assert_matches(model, results, tolerance):
    """transformers reads the engine's own text, so a near tie cannot send the two apart."""
    assert results
    for result in results:
        prompt = result.prompt_token_ids
        for output in result.outputs:
            tokens = torch.tensor([prompt + output.token_ids[:-1]], device=DEVICE)
            logits = model(tokens, logits_to_keep=len(output.token_ids)).logits[0]
            expected = logits.float().log_softmax(1).cpu()
            assert len(output.logprobs) == len(expected)
            for position, (row, scores) in enumerate(zip(expected, output.logprobs, strict=True)):
                where = f"token {position} after a prompt of {len(prompt)}"
                actual = torch.tensor([score.logprob for score in scores.values()])
                assert output.token_ids[position] in scores, where
                assert (actual - row[list(scores)]).abs().max() <= tolerance, where
                best = actual.topk(TOP).values
                assert (best - row.topk(TOP).values).abs().max() <= tolerance, where


def preemptions(llm):
    return llm._front.replicas[0].occupancy.preemptions


def worker(llm):
    return llm._front.replicas[0].ready.workers[0]

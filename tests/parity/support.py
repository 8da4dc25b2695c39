"""Checking the engine's log-probabilities against transformers'.

A position's error is the largest among its scores. In float32 every position must be within a
tolerance. In 16 bits that tolerance is so wide that a wrong scale could pass, so the mean error is
also held to what transformers itself loses in that dtype, and a control shows that this is enough.
"""

import contextlib
import copy

import pytest
import torch

from inspan import SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOP = 5
# Log-probabilities spread by about one here, so any wrong step is far outside these.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 0.15}
MARGIN = 1.25  # times the mean error of transformers in the same dtype
# Rounding turns a near tie into another expert, so this share of positions may be far off.
NEAR_TIES = 0.15

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="PyTorch finds no GPU here")
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the engine takes the GPU if there is one")


def scored(max_tokens, **changes):
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": TOP} | changes
    return SamplingParams(max_tokens=max_tokens, **settings)


def layout(tp=1, pp=1, dp=1, transport="shm"):
    return {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "data_parallel_size": dp,
        "transport": transport,
    }


def layout_name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


def preempting(pages):
    """Without the host's tier, whose saves hold newcomers back for as long as the host is busy."""
    return {"num_gpu_blocks_override": pages, "kv_offloading_size": 0}


def preemptions(llm):
    return llm._front.replicas[0].occupancy.preemptions


def worker(llm):
    return llm._front.replicas[0].ready.workers[0]


def add_noise(model, is_gain=lambda name: "norm" in name):
    """To every parameter, in values that every dtype holds. Norms' gains stay around one."""
    for name, parameter in model.named_parameters():
        is_vector = parameter.ndim == 1
        spread = 0.2 if is_vector else parameter.shape[-1] ** -0.5
        values = torch.randn(parameter.shape) * spread + (is_vector and is_gain(name))
        parameter.data = values.bfloat16().float()


class Reading:
    """Models read the engine's own text, so a near tie cannot send them apart.

    `images` has, for each result, what transformers' processor gives beside the tokens.
    """

    def __init__(self, results, images=None):
        assert results
        self._texts, self.places, scores = [], [], []
        for result, inputs in zip(results, images or [{}] * len(results), strict=True):
            prompt = result.prompt_token_ids
            for output in result.outputs:
                ids = []
                for token, row in zip(output.token_ids, output.logprobs, strict=True):
                    self.places.append(f"token {len(ids)} after a prompt of {len(prompt)}")
                    assert token in row, self.places[-1]
                    best = sorted(row, key=lambda known: -row[known].logprob)[:TOP]
                    ids.append([token, *best])
                    scores.append([row[known].logprob for known in [token, *best, *best]])
                self._texts.append((prompt + output.token_ids[:-1], torch.tensor(ids), inputs))
        self.engine = torch.tensor(scores)

    @torch.inference_mode()
    def by(self, model):
        """For each position, its scores for the engine's tokens, and then its own best."""
        scores = []
        for tokens, ids, inputs in self._texts:
            inputs = {key: _fitted(key, inputs[key], len(tokens), model) for key in inputs}
            tokens = torch.tensor([tokens], device=DEVICE)
            logits = model(tokens, logits_to_keep=len(ids), **inputs).logits[0]
            rows = logits.float().log_softmax(1).cpu()
            scores.append(torch.cat([rows.gather(1, ids), rows.topk(TOP).values], 1))
        return torch.cat(scores)


def _fitted(key, value, length, model):
    if key.endswith("type_ids"):
        value = torch.nn.functional.pad(value, (0, length - value.shape[1]))
    return value.to(DEVICE, model.dtype if value.is_floating_point() else value.dtype)


def errors(scores, expected):
    return (scores - expected).abs().amax(1)


def assert_matches(model, results, tolerance, images=None):
    reading = Reading(results, images)
    found = errors(reading.engine, reading.by(model))
    assert found.max() <= tolerance, (
        f"{reading.places[found.argmax()]} is off by {found.max():.3g}, "
        f"and the mean error is {found.mean():.3g}"
    )


def assert_matches_in(
    dtype, model, results, images=None, worst=None, rounded=None, wrong_by=0.1, outliers=0.0
):
    """`rounded` is the model as the engine rounds it, if there is more to that than `dtype`.

    The control is `model` with one scale `wrong_by` off. The `outliers` share of positions with
    the largest errors is left out of every figure.
    """
    if dtype == "float32":
        return assert_matches(model, results, TOLERANCES[dtype], images)
    reading, worst = Reading(results, images), worst or TOLERANCES[dtype]

    def kept(scores, expected):
        found = errors(scores, expected)
        assert found.isfinite().all()
        return found.sort().values[: round(len(found) * (1 - outliers))]

    exact = reading.by(model)
    ours = kept(reading.engine, exact)
    theirs = kept(reading.by(rounded or in_dtype(model, dtype)), exact)
    with last_feed_forward_scaled(model, 1 + wrong_by):
        control = kept(reading.engine, reading.by(model))
    figures = (
        f"Mean error in {dtype}: {ours.mean():.2g}, or {ours.mean() / theirs.mean():.2f} times "
        f"transformers' own (control: {control.mean() / theirs.mean():.2f}, limit: {MARGIN}). "
        f"Worst: {ours.max():.2g} (transformers: {theirs.max():.2g}, limit: {worst})."
    )
    print(figures)
    assert ours.mean() <= MARGIN * theirs.mean() and ours.max() <= worst, figures
    assert control.mean() > MARGIN * theirs.mean(), f"A wrong scale would pass. {figures}"
    return None


def in_dtype(model, dtype):
    """Buffers stay as they are, since RoPE's frequencies must."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return model


@contextlib.contextmanager
def last_feed_forward_scaled(model, factor):
    """As if the scale of one matrix were wrong. Gemma's norm would undo that, so it comes after."""
    *_, last = (
        module
        for name, module in model.get_decoder().named_modules()
        if name.endswith((".mlp", ".fc2", ".post_feedforward_layernorm"))
    )

    def scale(_module, _inputs, out):
        return (out[0] * factor, *out[1:]) if isinstance(out, tuple) else out * factor

    with last.register_forward_hook(scale):
        yield

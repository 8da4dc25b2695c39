"""Made-up steps that compile every kernel and show how much memory the largest step takes."""

from inspan.core.request import Sampling
from inspan.core.step import Admission, StepPlan

_EVERY_FEATURE = Sampling(
    temperature=1.0, top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1
)


def warm_up_plans(step_tokens: int, slots: int, length: int) -> list[StepPlan]:
    """No pages are granted, so all rows share page 0, and their results mean nothing."""
    row_tokens = min(step_tokens // slots, length)
    largest = [min(step_tokens - row_tokens * (slots - 1), length)] + [row_tokens] * (slots - 1)
    return [_plan([1]), _plan([min(step_tokens, length, 16)]), _plan(largest)]


def _plan(counts: list[int]) -> StepPlan:
    slots = list(range(len(counts)))
    scored_only = Sampling(logprobs=1)  # logprobs take the most memory
    admissions = [
        Admission(slot, [0] * count, count, scored_only if slot else _EVERY_FEATURE)
        for slot, count in enumerate(counts)
    ]
    return StepPlan(slots, [0] * len(counts), counts, admissions)

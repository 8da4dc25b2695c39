"""Made-up steps that reach every kernel and show how much memory the largest step takes."""

from msgspec.structs import replace

from inspan.core.protocol.pools import StepLimits
from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import Admission, StepPlan
from inspan.kernels.linear.product import TOKEN_TILES

_MIDDLING = 512  # tokens, for which experts have a tile of their own
_EVERY_FEATURE = Sampling(
    temperature=1.0,
    top_k=2,
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    allowed_tokens=frozenset({0}),
    logprobs=1,
)


def warm_up_plans(limits: StepLimits) -> list[StepPlan]:
    """No pages are granted, so all rows share page 0, and their results mean nothing."""
    step_tokens, slots = limits.max_num_batched_tokens, limits.max_num_seqs

    def step(tokens: int) -> StepPlan:
        rows = min(tokens, slots)
        each = min(tokens // rows, limits.max_model_len)
        return _plan([each] * (rows - 1) + [min(tokens - each * (rows - 1), limits.max_model_len)])

    sizes = sorted(
        {min(tokens, step_tokens) for tokens in (1, *TOKEN_TILES, _MIDDLING, step_tokens)}
    )
    longest = min(step_tokens, limits.max_model_len)
    prompts = sorted({min(tokens, longest) for tokens in (2, *TOKEN_TILES)})
    plans = [*map(_scored_prompt, prompts), *map(step, sizes)]
    for rows in {1, limits.decoded_tokens // (1 + limits.drafts)} if limits.drafts else ():
        plans += _plan([1] * rows), StepPlan([*range(rows)], [1] * rows, [1 + limits.drafts] * rows)
    return plans


def with_an_adapter(plans: list[StepPlan]) -> list[StepPlan]:
    return [
        replace(plan, admissions=[replace(one, adapter=0) for one in plan.admissions])
        for plan in plans
    ]


def least_plans(limits: StepLimits) -> list[StepPlan]:
    """These reach every kernel that reads a cache."""
    return [_plan([1]), _plan([min(2, limits.max_model_len, limits.max_num_batched_tokens)])]


def _scored_prompt(tokens: int) -> StepPlan:
    plan = _plan([tokens])
    if tokens > 1:
        plan.scored_rows = {0: 1}
    return plan


def _plan(counts: list[int]) -> StepPlan:
    slots = list(range(len(counts)))
    scored_only = Sampling(logprobs=1)  # logprobs take the most memory
    admissions = [
        Admission(slot, [0] * count, count, scored_only if slot else _EVERY_FEATURE)
        for slot, count in enumerate(counts)
    ]
    return StepPlan(slots, [0] * len(counts), counts, admissions)

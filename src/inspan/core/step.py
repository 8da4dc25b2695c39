"""What passes between the engine and a worker for one step."""

import msgspec

from inspan.core.request import Sampling, TokenLogprobs
from inspan.core.vision import Image

NAN_TOKEN = -1  # sampled in place of a token when a row's logits are not numbers


class Admission(msgspec.Struct, array_like=True):
    """A sequence takes a slot. `tokens` goes past the prompt if it has run before."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    images: list[Image] = []  # without their pixels


class PageGrant(msgspec.Struct, array_like=True):
    """`pages` go into the slot's page table from position `first` on."""

    slot: int
    first: int
    pages: list[int]


class StateGrant(msgspec.Struct, array_like=True):
    """The slot's recurrent state lives in `cell`, and starts as a copy of `snapshot` or blank."""

    slot: int
    cell: int
    snapshot: int | None


class StepPlan(msgspec.Struct, tag=True, omit_defaults=True):
    """Row i computes `counts[i]` tokens of `slots[i]`, from position `starts[i]`.

    A token past those of the admission is the one that the worker last sampled for that slot,
    which lets a step be planned before the one before it has ended. In a pipeline it is sampled
    on another stage, so `tokens` has each row's first.
    """

    slots: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    admissions: list[Admission] = []
    grants: list[PageGrant] = []
    tokens: list[int] = []
    awaits_masks: bool = False
    scored_rows: dict[int, int] = {}  # those whose prompt is scored, and how many top tokens each
    window_grants: list[PageGrant] = []  # for the page table of window layers
    state_grants: list[StateGrant] = []  # carried out in order, before the step
    snapshots: list[tuple[int, int]] = []  # cells to copy after the step: from, to
    images: list[tuple[int, Image]] = []  # those that a slot reaches in this step


class Masks(msgspec.Struct, tag=True):
    """Follows a plan that awaits it, and lets it sample. `bits[i]` is for the rows `rows[i]`.

    A mask has a bit for each token. Ranks that do not sample get none.
    """

    bits: list[bytes] = []
    rows: list[list[int]] = []


class StepResult(msgspec.Struct, tag=True):
    """New tokens for each row of the oldest plan: none for a row in the middle of its prompt."""

    tokens: list[list[int]]
    logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}

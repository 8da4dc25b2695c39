"""What passes between the engine and a worker for one step."""

import msgspec

from inspan.core.model.vision import Image
from inspan.core.protocol.request import Sampling, Texts, TokenLogprobs

NAN_TOKEN = -1  # sampled in place of a token when a row's logits are not numbers
NO_ADAPTER = -1


class Admission(msgspec.Struct, array_like=True):
    """A sequence takes a slot. `tokens` goes past the prompt if it has run before."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    images: list[Image] = []  # without their pixels
    adapter: int = NO_ADAPTER  # the slot of its LoRA adapter


class AdapterLoad(msgspec.Struct, array_like=True):
    """An adapter's file takes the place of what an adapter slot held."""

    slot: int
    path: str
    content: bytes = b""  # for a worker that may not see the engine's files


class Grant(msgspec.Struct, array_like=True):
    """`pages` go into the slot's page table for that pool, from position `first` on."""

    pool: int
    slot: int
    first: int
    pages: list[int]


class Copy(msgspec.Struct, array_like=True):
    pool: int
    source: int | None  # None for zeros
    target: int


class StepPlan(msgspec.Struct, tag=True, omit_defaults=True):
    """Row i computes `counts[i]` tokens of `slots[i]`, from position `starts[i]`.

    Within the tokens of its admission that is exact. Past them both are upper bounds, and all but
    one token are drafts. The device knows the slot's length and its next tokens, so a step can be
    planned before the one before it has ended.

    A pipeline samples on another stage, so there `tokens` has each row's first.
    """

    slots: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    admissions: list[Admission] = []
    grants: list[Grant] = []
    copies: list[Copy] = []  # made in order, before the step
    tokens: list[int] = []
    awaits_masks: bool = False
    scored_rows: dict[int, int] = {}  # those whose prompt is scored, and how many top tokens each
    images: list[tuple[int, Image]] = []  # those that a slot reaches in this step
    adapters: list[AdapterLoad] = []
    texts: list[Texts] = []  # for an encoder: those of each row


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
    checked: list[int] = []  # with speculation, for each row: how many drafts it checked,
    matches: list[int] = []  # and the length of the match that it has found since
    expert_lookups: tuple[int, int] | None = None  # new hits and misses in the cache of experts
    vectors: list[bytes] = []  # for each row, from a model that makes them: as in `Output`

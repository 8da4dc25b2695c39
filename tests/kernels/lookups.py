"""A lookup kernel against a plain search, on sequences of few different tokens."""

import random

import torch

from inspan.core.model.speculation import Lookup
from inspan.kernels.sampling.lookup import TokenPages
from inspan.kernels.step import SlotState
from tests.kernels.steps import make_step

LENGTHS, PAGE_SIZE, DRAFTS = Lookup(3, 6), 4, 5


def plain_search(tokens):
    for length in range(LENGTHS.most, LENGTHS.least - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return length, (tokens[end:] * DRAFTS)[:DRAFTS]
    return 0, [-7] * DRAFTS


def assert_finds_the_latest_longest_match(look_up, device):
    draw = random.Random(0)
    texts = [draw.choices(range(3), k=size) for size in (2, 5, 9, 20, 20, 40, 90, 2500)] + [[1] * 7]
    width = -(-max(map(len, texts)) // PAGE_SIZE)
    table = torch.randperm(len(texts) * width).int().view(len(texts), width).to(device)
    past = TokenPages(table.new_zeros(table.numel(), PAGE_SIZE), table)
    step = make_step([(slot, 0, len(text) - 1) for slot, text in enumerate(texts)], device)
    step.tokens = table.new_tensor([token for text in texts for token in text[:-1]])
    step.row_draws.zero_()
    next_tokens = table.new_tensor([[text[-1]] + [-7] * DRAFTS for text in texts])
    state = SlotState(step.rows[:, 1].contiguous(), next_tokens, None)
    look_up(step, past, state, LENGTHS, matches := table.new_full([len(texts)], -1))
    found = zip(matches.tolist(), next_tokens[:, 1:].tolist(), strict=True)
    assert list(found) == list(map(plain_search, texts))

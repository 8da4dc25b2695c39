import random

import numpy as np
import pytest
import torch

from inspan.core.protocol.request import Sampling
from inspan.core.protocol.step import Admission
from inspan.worker.step.bad_words import BadWords
from tests.kernels.support import DEVICE, ints

VOCAB = 3


def banned_after(output, words):
    return {w[-1] for w in words if len(w) == 1 or tuple(output[1 - len(w) :]) == w[:-1]}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_a_row_is_kept_from_what_would_end_a_word_whichever_drafts_held(seed):
    draw, bad_words = random.Random(seed), BadWords(3, DEVICE)

    def some(least, most):
        return draw.choices(range(VOCAB), k=draw.randint(least, most))

    shared = tuple(tuple(some(2, 4)) for _ in range(4))
    lists, prompts = [shared, shared, ((1,), tuple(some(2, 3)))], [some(1, 200) for _ in range(3)]
    outputs = [[], some(1, 9), some(1, 200)]  # as after a preemption
    for slot, (words, prompt, output) in enumerate(zip(lists, prompts, outputs, strict=True)):
        bad_words.admit(Admission(slot, prompt + output, len(prompt), Sampling(bad_words=words)))
    for _ in range(60):
        drafts = [some(0, 5) for _ in outputs]
        rows = [
            (s, outputs[s] + drafts[s][:n]) for s in range(3) for n in range(len(drafts[s]) + 1)
        ]
        texts = [prompts[slot] + output for slot, output in rows]
        logits, slots = torch.zeros(len(rows), VOCAB, device=DEVICE), [slot for slot, _ in rows]
        positions, tokens = ints([len(t) - 1 for t in texts]), ints([t[-1] for t in texts])
        bad_words.apply(logits, np.array(slots, np.int32), positions, tokens.clone)
        found = [set(np.flatnonzero(row < -1e6)) for row in logits.cpu().numpy()]
        assert found == [banned_after(output, lists[slot]) for slot, output in rows]
        for output, own in zip(outputs, drafts, strict=True):
            output += own[: draw.randint(0, len(own))] + some(1, 1)

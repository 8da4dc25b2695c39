"""Sampling settings, and a way to try them."""

from typing import NamedTuple

import numpy as np
import torch

from inspan.core.protocol.request import Sampling
from inspan.kernels.sampling.sample import Draws, setting_words


class Setting(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


GREEDY = Setting(temperature=0)
RANDOM = [
    Setting(),
    Setting(0.6, top_k=2),
    Setting(2.0, top_k=20),
    Setting(1.5, top_p=0.3),
    Setting(1.0, top_p=0.9),
    Setting(1.5, min_p=0.2),
    Setting(2.0, top_k=30, top_p=0.7),
    Setting(1.3, top_k=40, top_p=0.8, min_p=0.05),
]
ONLY_THE_TOP = [
    GREEDY,
    Setting(0, top_k=5, top_p=0.5, min_p=0.1),
    Setting(5, top_k=1),
    Setting(5, top_p=1e-9),
    Setting(5, min_p=1),
    Setting(1e-6),
    Setting(1e-6, top_k=3, top_p=0.9, min_p=0.1),
    Setting(1e-38, top_p=0.9),
]


def draws_for(settings, device):
    """Each setting in a slot of its own, and with its own noise."""
    words = [setting_words(Sampling(seed=7, **one._asdict()), 1 << 30) for one in settings]
    rows = torch.arange(len(settings), dtype=torch.int32, device=device)
    return Draws(rows.flip(0), rows, torch.tensor(np.stack(words[::-1]), device=device))


def draw(pick, logits, settings):
    """One token for each setting. One row of logits serves them all."""
    logits = logits.expand(len(settings), -1).contiguous()
    return pick(logits, draws_for(settings, logits.device)).tokens.tolist()


def assert_parts_agree_with_the_whole(pick, logits):
    """As ranks draw: each from its part of the vocabulary, of which the last has no token."""
    draws = draws_for([GREEDY, Setting(), Setting(3.0)] * 2, logits.device)
    logits = logits.expand(6, -1).clone()
    logits[:, 64:], logits[5, 40] = -torch.inf, torch.nan
    parts = [pick(logits[:, at : at + 32].contiguous(), draws, at) for at in (0, 32, 64)]
    tokens, scores = (torch.stack(field) for field in zip(*parts, strict=True))
    best = tokens.gather(0, scores.argmax(0, keepdim=True))[0]
    assert best.tolist() == pick(logits, draws).tokens.tolist()

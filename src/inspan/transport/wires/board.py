"""Host memory through which GPUs exchange messages without their processors' help.

Each rank of a stage has two slots, which rounds use in turn. Every 8-byte word holds 4 bytes of
the message under the round's number, so a word vouches for itself: no fences and no PCIe atomics
are needed. A slot is free again two rounds on, because nobody finishes a round before all have
begun it. Numbers wrap after 2**32 rounds, so a stale word could pass only if it were that old.
"""

MESSAGE_BYTES = 4 << 20  # the most in one round
LENGTH_WORD = 0  # how many words the message has, under the round's number
GAVE_UP_WORD = 8  # in a rank's first slot: 1 + the group rank for whom it waited in vain
HEADER_WORDS = 16
SLOT_WORDS = HEADER_WORDS + MESSAGE_BYTES // 4


def board_bytes(ranks: int) -> int:
    return ranks * 2 * SLOT_WORDS * 8

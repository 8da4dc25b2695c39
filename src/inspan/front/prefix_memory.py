"""A guess at which prompt prefixes a replica still has in its cache."""

from collections import OrderedDict

from inspan.core.protocol.request import Request

_BLOCK_TOKENS = 32


def block_hashes(request: Request) -> list[int]:
    """Each names all tokens up to its block's end. A collision only picks a worse replica."""
    tokens = list(request.prompt)
    for image in request.images:  # whose tokens are the same whatever it shows
        tokens[image.start] = hash(image.digest)
    hashes = [hash(request.cache_salt)]
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[end - _BLOCK_TOKENS : end])))
    return hashes[1:]


class PrefixMemory:
    def __init__(self, cache_tokens: int) -> None:
        self._most = cache_tokens // _BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, hashes: list[int]) -> int:
        missing = (index for index, block in enumerate(hashes) if block not in self._blocks)
        return next(missing, len(hashes)) * _BLOCK_TOKENS

    def remember(self, hashes: list[int]) -> None:
        for block in reversed(
            hashes
        ):  # so that a prefix is forgotten from its end, as in the cache
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)

"""About how much memory a request takes while it is open."""

from inspan.core.protocol.request import Request

TOKEN_BYTES = 40  # an integer, and its place in a list
_KEYED_BYTES = 128  # the same in a dict or a set
_LOGPROB_BYTES = 256  # a token and its score, as objects and then as JSON
_BASE_BYTES = 4096


def token_bytes(logprobs: int | None) -> int:
    return TOKEN_BYTES + (0 if logprobs is None else _LOGPROB_BYTES * (logprobs + 1))


def footprint(request: Request) -> int:
    sampling = request.sampling
    keyed = (sampling.logit_bias, sampling.stop_tokens, sampling.allowed_tokens)
    return (
        _BASE_BYTES
        + token_bytes(sampling.prompt_logprobs) * len(request.prompt)
        + TOKEN_BYTES * len(request.output)
        + _KEYED_BYTES * sum(map(len, keyed))
        + sum(len(image.pixels) for image in request.images)
        + (len(request.constraint.source) if request.constraint else 0)
    )

"""About how much memory the engine gives to a request while it is open."""

from inspan.core.request import Request

TOKEN_BYTES = 40  # an integer, and its place in a list
_KEYED_BYTES = 128  # the same in a dict or a set
_BASE_BYTES = 4096


def footprint(request: Request) -> int:
    sampling = request.sampling
    keyed = (sampling.logit_bias, sampling.stop_tokens, sampling.allowed_tokens)
    return (
        _BASE_BYTES
        + TOKEN_BYTES * (len(request.prompt) + len(request.output))
        + _KEYED_BYTES * sum(map(len, keyed))
        + sum(len(image.pixels) for image in request.images)
        + (len(request.constraint.source) if request.constraint else 0)
    )

import numpy as np
import pytest

from inspan import RequestError, SamplingParams


def test_numpys_values_and_any_sequence_are_taken():
    params = SamplingParams(
        temperature=np.float32(0.5),
        max_tokens=np.int64(3),
        stop=("a",),
        stop_token_ids=np.arange(2),
        allowed_token_ids=range(2),
        logit_bias={np.int64(1): -np.inf},
        seed=2**64 - 1,
    )
    plain = {"stop": ["a"], "stop_token_ids": [0, 1], "allowed_token_ids": [0, 1]}
    plain |= {"logit_bias": {1: -float("inf")}, "seed": 2**64 - 1}
    assert params == SamplingParams(temperature=0.5, max_tokens=3, **plain)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", object()),
        ("n", True),
        ("n", None),
        ("seed", 2**64),
        ("stop", b"a"),
        ("stop_token_ids", [1.5]),
        ("logit_bias", {1: float("nan")}),
        ("ignore_eos", "no"),
        ("min_tokens", 17),
        ("structured_outputs", {"regex": "a"}),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(RequestError, match=f"`{name}` cannot be") as raised:
        SamplingParams(**{name: value})
    assert raised.value.param == name

from tests.kernels.lookups import assert_finds_the_latest_longest_match


def test_a_lookup_finds_the_latest_longest_match(kernels):
    assert_finds_the_latest_longest_match(kernels.look_up, "cpu")

import pytest

from inspan.core.errors import InspanError
from inspan.core.settings import Settings, checked_settings


def test_good_values_are_kept():
    values = {"model": "m", "dtype": "half", "gpu_memory_utilization": 1, "max_model_len": None}
    assert checked_settings(values) == Settings(model="m", dtype="half", gpu_memory_utilization=1)


@pytest.mark.parametrize(
    ("name", "value", "seen", "fix"),
    [
        ("max_model_length", 8, "'max_model_length'", "Did you mean max_model_len?"),
        ("zzz", 1, "'zzz'", "block_size"),
        ("dtype", "int8", "--dtype cannot be 'int8'", "bfloat16"),
        ("block_size", 24, "--block-size cannot be 24", "16, 32"),
        ("max_num_seqs", 0, "--max-num-seqs cannot be 0", ">= 1"),
        ("max_num_seqs", True, "--max-num-seqs cannot be True", "int"),
        ("max_model_len", "8", "--max-model-len cannot be '8'", "int"),
        ("max_model_len", 2**70, "--max-model-len cannot be", "<="),
        ("gpu_memory_utilization", 90, "--gpu-memory-utilization cannot be 90", "<= 1"),
        ("gpu_memory_utilization", float("nan"), "cannot be nan", "> 0"),
        ("seed", -1, "--seed cannot be -1", ">= 0"),
    ],
)
def test_a_bad_value_names_its_flag_and_what_is_allowed(name, value, seen, fix):
    with pytest.raises(InspanError) as caught:
        checked_settings({"model": "m", name: value})
    assert caught.value.cause == "bad-setting"
    assert seen in caught.value.seen
    assert fix in caught.value.fix

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from inspan.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE, find_tensors, read_header
from inspan.core.errors import InspanError

QUICK = settings(derandomize=True, database=None, deadline=None)
TENSORS = st.dictionaries(
    st.text(max_size=6),
    arrays(
        st.sampled_from([np.float16, np.float32, np.int64, np.uint8]),
        array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    max_size=4,
)
SAMPLE = safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones(4, "f2")})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / SINGLE_FILE


def read_as_the_library_does(path, content):
    path.write_bytes(content)
    return {
        name: {"dtype": t.dtype, "shape": list(t.shape), "data": content[t.offset :][: t.size]}
        for name, t in read_header(path).items()
    }


def assert_same_verdict(path, content):
    try:
        expected = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        with pytest.raises(InspanError, match="model-damaged"):
            read_as_the_library_does(path, content)
    else:
        assert read_as_the_library_does(path, content) == expected


@QUICK
@given(TENSORS, st.sampled_from([None, {"format": "pt"}]))
def test_tensors_lie_where_the_library_finds_them(path, tensors, metadata):
    content = safetensors.numpy.save(tensors, metadata)
    assert read_as_the_library_does(path, content) == dict(safetensors.deserialize(content))


@settings(QUICK, max_examples=300)
@given(st.integers(0, len(SAMPLE) - 1), st.sampled_from(b'0123489-.,"[]{} \x00\xff'))
def test_a_changed_byte_is_refused_just_when_the_library_refuses_it(path, index, byte):
    assert_same_verdict(path, SAMPLE[:index] + bytes([byte]) + SAMPLE[index + 1 :])


@QUICK
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=3), st.integers(0, 4))
def test_gaps_overlaps_and_spare_bytes_are_refused_as_by_the_library(path, spans, stored):
    entries = {
        f"t{n}": {"dtype": "BF16", "shape": [size], "data_offsets": [2 * at, 2 * (at + size)]}
        for n, (at, size) in enumerate(spans)
    }
    header = json.dumps(entries).encode()
    assert_same_verdict(path, len(header).to_bytes(8, "little") + header + bytes(range(2 * stored)))


def test_a_file_cut_anywhere_is_called_cut_short(path):
    for length in range(len(SAMPLE)):
        with pytest.raises(InspanError, match=f"is cut short: it has {length} of"):
            read_as_the_library_does(path, SAMPLE[:length])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.example/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Sign in</html>", "is not a safetensors file"),
    ],
)
def test_what_is_often_downloaded_by_mistake_is_named(path, content, words):
    with pytest.raises(InspanError, match=words):
        read_as_the_library_does(path, content)


def write_index(folder, weight_map):
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


def test_the_index_decides_between_shards_that_hold_the_same_name(tmp_path):
    for shard in ("1.safetensors", "2.safetensors"):
        (tmp_path / shard).write_bytes(SAMPLE)
    weight_map = {"a": "1.safetensors", "b": "2.safetensors"}
    write_index(tmp_path, weight_map)
    assert {name: t.path.name for name, t in find_tensors(tmp_path).items()} == weight_map


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [
        ({"a": "gone.safetensors"}, r"model-not-found.*gone\.safetensors"),
        (None, "has no weight_map"),
        ({}, "has no weight_map"),
        ({"a": 1}, "has no weight_map"),
        ({"a": "../outside.safetensors"}, "outside its folder"),
        ({"a": "/outside.safetensors"}, "outside its folder"),
    ],
)
def test_a_bad_index_is_explained(tmp_path, weight_map, words):
    write_index(tmp_path, weight_map)
    with pytest.raises(InspanError, match=words):
        find_tensors(tmp_path)


def test_a_folder_without_weights_suggests_random_ones(tmp_path):
    with pytest.raises(InspanError, match="--load-format dummy"):
        find_tensors(tmp_path)


@pytest.mark.parametrize(
    "view, same",
    [
        (lambda t: t.at(2), lambda a: a[2]),
        (lambda t: t.at(1).rows(1, step=2), lambda a: a[1, 1::2]),
        (lambda t: t.transposed().at(1).rows(0, step=2), lambda a: a[1].T[::2]),
        (lambda t: t.at(0).split(2)[1], lambda a: a[0, 2:]),
    ],
)
def test_a_view_lies_where_numpys_does(path, view, same):
    array = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    path.write_bytes(safetensors.numpy.save({"a": array}))
    stored = view(read_header(path)["a"])
    found = np.ndarray(stored.shape, np.float32, path.read_bytes(), stored.offset, stored.steps)
    assert np.array_equal(found, same(array))
    assert stored.size == found.nbytes

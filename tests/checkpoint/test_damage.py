"""A damaged file gives a result or one of Inspan's errors, quickly and in little memory."""

import contextlib
import gzip
import json
import tracemalloc
from argparse import Namespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.checkpoint.gguf.header import read_header as read_gguf_header
from inspan.checkpoint.weight_files import read_header
from inspan.cli import explain
from inspan.core.errors import InspanError
from tests.checkpoint.gguf_files import convert, opened, save_model

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=120)
MOST_BYTES = 20 << 20
NUMBERS = st.sampled_from([0, 1, 3, 9, 255, 2**22, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1])


@contextlib.contextmanager
def clear_and_small():
    tracemalloc.start()
    try:
        with contextlib.suppress(InspanError):
            yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


@st.composite
def damaged(draw, content, places):
    content = bytearray(content)
    for place in draw(st.lists(places, min_size=1, max_size=2)):
        new = draw(NUMBERS).to_bytes(8, "little")[: draw(st.sampled_from([1, 4, 8]))]
        content[place : place + len(new)] = new
    return bytes(content)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "file.gguf"


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_gguf(model_type, tmp_path, path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    whole = convert(save_model(model_type, tmp_path, **small), tmp_path / "whole.gguf")
    content, (metadata, tensors, _) = whole.read_bytes(), read_gguf_header(whole)
    # Most of a header is the vocabulary's text. The numbers lie just after the names.
    ends = [content.index(name.encode()) + len(name) for name in (*metadata._values, *tensors)]
    after_names = st.builds(int.__add__, st.sampled_from(ends), st.sampled_from([0, 4, 8, 12, 20]))

    @QUICK
    @given(damaged(content, after_names | st.integers(0, max(ends) + 64)))
    def check(changed):
        path.write_bytes(changed)
        with clear_and_small():
            opened(path)

    check()


@QUICK
@given(
    st.sampled_from(["F32", "BOOL", "F4", "Q4_K", ""]),
    st.lists(NUMBERS | st.just(-1), max_size=3),
    st.lists(NUMBERS, max_size=3),
    st.none() | NUMBERS,
)
def test_safetensors(path, dtype, shape, offsets, length):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    path.write_bytes((length or len(header)).to_bytes(8, "little") + header + bytes(1))
    with clear_and_small():
        assert all(tensor.size == 1 for tensor in read_header(path).values())


LOG = "INFO 05-01 10:00:00 starting\ntorch.OutOfMemoryError: CUDA out of memory.\n" * 3
FORMS = [LOG.encode(), LOG.encode("utf-16"), LOG.encode("utf-32"), gzip.compress(LOG.encode(), 6)]


def test_logs(path, capfd):
    @QUICK
    @given(st.sampled_from(FORMS).flatmap(lambda log: damaged(log, st.integers(0, 90))), NUMBERS)
    def check(changed, length):
        path.write_bytes(changed[: length or None])
        with contextlib.suppress(InspanError):
            assert explain.run(Namespace(log=str(path), json=True)) == 0
            assert "verdict" in json.loads(capfd.readouterr().out)

    check()

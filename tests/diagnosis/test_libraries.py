"""The samples were made by clang and nvcc, with samples/make.sh."""

import struct
import zlib
from pathlib import Path

import pytest
import zstandard
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.cache import cache_folder
from inspan.diagnosis.machine.libraries import find_libraries, read_library
from inspan.diagnosis.targets import runs_on
from tests.diagnosis.machines import SAMPLES

TARGETS = {
    "instinct.bin": ["gfx90a", "gfx942"],
    "compressed.bin": ["gfx1030", "gfx1100", "gfx1201"],
    "generic.bin": ["gfx11-generic"],
    "cuda.bin": ["sm_80", "compute_90"],
}


def hip_section(sample):
    """Where its contents start, and where its header does."""
    with (SAMPLES / sample).open("rb") as file:
        elf = ELFFile(file)
        index = elf.get_section_index(".hip_fatbin")
        return elf.get_section(index)["sh_offset"], elf["e_shoff"] + index * elf["e_shentsize"]


@pytest.mark.parametrize("sample", TARGETS)
def test_targets(sample):
    assert read_library(SAMPLES / sample).targets == TARGETS[sample]


def with_bundle(folder, version, plain):
    data = bytearray((SAMPLES / "compressed.bin").read_bytes())
    start, _ = hip_section("compressed.bin")
    packed = zlib.compress(plain)
    sizes = {1: struct.pack("<I", len(plain)), 3: struct.pack("<QQ", 32 + len(packed), len(plain))}
    bundle = b"CCOB" + struct.pack("<HH", version, 0) + sizes[version] + bytes(8) + packed
    data[start : start + 4096] = bundle.ljust(4096, b"\0")
    (folder / "other.so").write_bytes(data)
    return folder / "other.so"


@pytest.mark.parametrize("version", [1, 3])
def test_the_other_versions_of_the_compressed_header(tmp_path, version):
    start, _ = hip_section("compressed.bin")
    packed = (SAMPLES / "compressed.bin").read_bytes()[start + 24 :]
    plain = zstandard.ZstdDecompressor().decompressobj().decompress(packed)
    assert read_library(with_bundle(tmp_path, version, plain)).targets == TARGETS["compressed.bin"]


def test_a_bundle_that_unpacks_to_nothing_is_damaged(tmp_path):
    assert "is damaged" in read_library(with_bundle(tmp_path, 3, b"")).unreadable


def test_code_that_was_moved_out_is_unknown_rather_than_missing(tree):
    data = bytearray((SAMPLES / "instinct.bin").read_bytes())
    no_bits = 8
    struct.pack_into("<I", data, hip_section("instinct.bin")[1] + 4, no_bits)
    tree.libraries.append(tree.write("lib/librccl.so.1", bytes(data)))
    tree.amd_card(110501)
    notes = tree.notes(None)
    assert notes.findings == []
    assert "kpack" in notes.unchecked[0]


def test_rocblas_needs_its_matrix_products_beside_it(tree):
    tree.library("librocblas.so.4", "instinct.bin")
    tree.write("lib/rocblas/library/TensileLibrary_lazy_gfx942.dat", "")
    found = find_libraries((), {"LD_LIBRARY_PATH": str(tree.root / "lib")})
    assert [each.targets for each in found if each.name == "rocBLAS"] == [["gfx942"]]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(sorted(TARGETS)), st.data())
def test_a_damaged_library_raises_nothing(tmp_path_factory, sample, data):
    content = bytearray((SAMPLES / sample).read_bytes())
    code = 0x6C8 if sample == "cuda.bin" else 0x1000
    places = st.integers(0, 64) | st.integers(code, code + 200) | st.integers(-900, -1)
    for place in data.draw(st.lists(places, max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.so"
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    library = read_library(path)
    assert not (library.targets and library.unreadable)


@pytest.mark.parametrize(
    ("built_for", "card", "runs"),
    [
        ("gfx11-generic", "gfx1151", True),
        ("gfx11-generic", "gfx1201", False),
        ("gfx9-generic", "gfx90a", False),
        ("gfx1100", "gfx1101", False),
        ("sm_80", "sm_89", True),
        ("sm_86", "sm_80", False),
        ("sm_90", "sm_120", False),
        ("compute_90", "sm_120", True),
    ],
)
def test_which_code_runs_on_which_card(built_for, card, runs):
    assert runs_on([built_for], card) == runs


def test_debians_librocrand():
    unpacked = cache_folder().with_name("inspan-tests") / "librocrand"
    found = [*unpacked.rglob("librocrand.so.1.1"), *Path("/usr/lib").glob("*/librocrand.so.1.1")]
    if not found:
        pytest.skip("needs Debian 12's librocrand1, which .ci/run unpacks")
    expected = ["gfx803", "gfx900", "gfx906", "gfx908", "gfx90a", "gfx1030"]
    assert read_library(found[0]).targets == expected

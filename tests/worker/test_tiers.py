"""A rank's pages in host memory and in files, without an engine."""

import errno
import mmap
import os
import shutil
import threading

import pytest

from inspan.core.protocol.tiers import Transfer
from inspan.worker.tiers import host as host_module
from inspan.worker.tiers.disk import Disk
from inspan.worker.tiers.files import PageFiles
from inspan.worker.tiers.host import HostPages

SIZE, PAGES = 8192, 8
NAMES = [bytes([page + 1]) * 32 for page in range(PAGES)]


def host_pages():
    return HostPages(PAGES, SIZE, lambda _, size: mmap.mmap(-1, size), None)


class Rank:
    """Page n of its host has the byte n + 1."""

    def __init__(self, root, binding="a" * 32, stem="rank0", most=1 << 30, pages=PAGES):
        self.folder, self.answers, self.host = root / f"kv-v1-{binding}", [], host_pages()
        self.host.prepare(range(PAGES), None)
        for page in range(PAGES):
            self.host.bytes_of(page).fill_(page + 1)
        self.disk = Disk(
            lambda _: PageFiles(root, most, binding, stem, pages, SIZE),
            [self.host],
            self.answers.append,
        )

    def ask(self, way, upper=(), lower=(), date=1):
        names = [NAMES[page] for page in lower]
        self.disk.carry_out(Transfer(0, way, 0, [*upper], [*lower], names, date), self.disk.life)
        return self.answers[-1] if self.answers else None

    def write(self, *pages, date=1):
        return self.ask("write", pages, pages, date)

    def readable(self, *pages):
        found = []
        for page in pages:
            if not self.ask("read", [7], [page]).failed:
                assert self.host.bytes_of(7).eq(page + 1).all()
                found.append(page)
        return found

    def listed(self, distrusts_from=0):
        return [page for page, _, _ in self.ask("list", date=distrusts_from).listed]


def test_files_are_private_and_outlive_their_writer(tmp_path):
    Rank(tmp_path / "kv").write(0, 2)
    rank = Rank(tmp_path / "kv")
    assert rank.ask("list", date=0).listed == [(0, NAMES[0], 1), (2, NAMES[2], 1)]
    assert rank.readable(0, 1, 2, 3) == [0, 2]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize("suffix", ["pages", "index"])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_a_damaged_or_cut_file_loses_only_that_page(tmp_path, suffix, harm):
    (rank := Rank(tmp_path)).write(0, 1, 2)
    content = bytearray((path := rank.folder / f"rank0.{suffix}").read_bytes())
    content[-1:] = b"" if harm == "cut" else [content[-1] ^ 1]
    path.write_bytes(content)
    rank = Rank(tmp_path)
    assert rank.listed()[:2] == rank.readable(0, 1, 2) == [0, 1]
    assert "damaged or cut" in rank.answers[-1].problem
    rank.write(2)
    assert rank.readable(2) == [2]


def test_files_of_another_model_or_rank_are_refused_under_any_name(tmp_path):
    (rank := Rank(tmp_path)).write(0)
    shutil.copytree(rank.folder, tmp_path / f"kv-v1-{'b' * 32}")
    for suffix in ("index", "pages"):
        shutil.copy(rank.folder / f"rank0.{suffix}", rank.folder / f"rank1.{suffix}")
    assert Rank(tmp_path, "b" * 32).readable(0) == Rank(tmp_path, stem="rank1").readable(0) == []


def test_a_link_in_place_of_a_file_is_not_followed(tmp_path):
    (rank := Rank(tmp_path)).folder.mkdir()
    (rank.folder / "rank0.pages").symlink_to(notes := tmp_path / "notes")
    notes.write_text("mine")
    assert rank.write(0).failed == [0] and notes.read_text() == "mine"


def test_distrusted_pages_are_erased_and_a_smaller_tier_shrinks_its_files(tmp_path):
    rank = Rank(tmp_path)
    rank.write(0, 5, date=10), rank.write(1, date=20)
    assert rank.listed(distrusts_from=20) == rank.listed() == [0, 5]
    assert Rank(tmp_path, pages=2).listed() == [0]
    assert (rank.folder / "rank0.pages").stat().st_size == 2 * SIZE


def test_only_the_stalest_folder_of_ours_makes_way(tmp_path):
    (tmp_path / "photos").mkdir()
    old, newer, own = (Rank(tmp_path, letter * 32, most=11 * SIZE) for letter in "abc")
    for rank in (old, newer):
        rank.write(0, 1, 2, 3)
    for file in old.folder.iterdir():
        os.utime(file, (0, 0))
    own.write(0)
    assert old.folder.exists()
    own.write(1, 2, 3)
    assert {*tmp_path.iterdir()} == {tmp_path / "photos", newer.folder, own.folder}


def test_a_disk_that_fills_within_a_page_fails_that_page(tmp_path, monkeypatch):
    (rank := Rank(tmp_path)).write(0)
    pwrite = os.pwrite

    def until_full(file, content, offset):
        if offset > SIZE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(file, content[:100], offset)

    monkeypatch.setattr(os, "pwrite", until_full)
    answer = rank.write(1)
    assert answer.failed == [1] and "No space left" in answer.problem
    assert rank.listed() == rank.readable(0, 1) == [0]


def test_a_read_that_returns_after_a_sleep_touches_nothing(tmp_path, monkeypatch):
    (rank := Rank(tmp_path)).write(0)
    read, hanging, ended = PageFiles.read, threading.Event(), threading.Event()

    def read_slowly(*arguments):
        hanging.set()
        ended.wait(30)
        return read(*arguments)

    monkeypatch.setattr(PageFiles, "read", read_slowly)
    (thread := threading.Thread(target=rank.ask, args=["read", [7], [0]])).start()
    assert hanging.wait(30)
    rank.disk.abandon()
    ended.set()
    thread.join(30)
    assert len(rank.answers) == 1 and rank.host.bytes_of(7).eq(8).all()


def test_host_memory_is_taken_by_the_chunk_and_only_above_the_reserve(monkeypatch):
    monkeypatch.setattr(host_module, "_CHUNK_BYTES", 3 * SIZE)
    monkeypatch.setattr(host_module, "host_memory", lambda: (17 * SIZE, 100 * SIZE))
    host = host_pages()
    assert host.prepare([0, 7], leaves=5 * SIZE) == [0, 7]
    assert host.prepare([7, 2, 3], leaves=0) == [7]
    runs = [(part.start, len(run)) for part, run in host.runs([0, 1, 2, 3, 5])]
    assert runs == [(0, 3), (3, 1), (4, 1)]

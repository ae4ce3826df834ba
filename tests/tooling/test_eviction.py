"""The cache on disk is bounded, and what was used least recently goes first."""

import os
import shutil
import time

import pytest
import torch

import ferrule
from ferrule._build import cache, eviction
from ferrule._build.eviction import evict, mark_used
from support import KERNEL, MANIFEST

HOUR = 3600


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def fill(folder, count, size=10):
    """Files and folders by turns. Entry 0 is the newest."""
    for number in range(count):
        entry = folder / str(number)
        file = entry / "deep/data" if number % 2 else entry
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(size))
        age(entry, HOUR + number)


def names(folder):
    return " ".join(sorted(os.listdir(folder)))


@pytest.mark.parametrize(
    ("entries", "size", "left"), [(3, 100, "0 1 2"), (9, 45, "0 1 2 3"), (5, 50, "0 1 2 3 4"), (9, 1, "0")]
)
def test_both_limits_hold(tmp_path, entries, size, left):
    fill(tmp_path, 5)
    evict(tmp_path, entries, size)
    assert names(tmp_path) == left


def test_a_use_renews_an_entry_even_during_an_eviction(tmp_path, monkeypatch):
    fill(tmp_path, 5)
    mark_used(tmp_path / "4")
    monkeypatch.setattr(eviction, "_size", lambda entry: mark_used(tmp_path / "3") or 0)
    evict(tmp_path, 2, 100)
    assert names(tmp_path) == "0 3 4"


def test_what_others_are_writing_or_reading_is_spared(tmp_path):
    fill(tmp_path, 3)
    for name, seconds in {".writing": 2 * HOUR, ".abandoned": 25 * HOUR}.items():
        (tmp_path / name).mkdir()
        age(tmp_path / name, seconds)
    mark_used(tmp_path / "1"), mark_used(tmp_path / "2")
    evict(tmp_path, 1, 100, spare_seconds=60)
    assert names(tmp_path) == ".writing 1 2"
    evict(tmp_path / "missing", 1, 1)


def test_a_link_goes_without_its_target(tmp_path):
    fill(tmp_path / "theirs", 2)
    fill(tmp_path / "cache", 1)
    (tmp_path / "cache/link").symlink_to(tmp_path / "theirs")
    os.utime(tmp_path / "cache/link", (0, 0), follow_symlinks=False)
    evict(tmp_path / "cache", 1, 100)
    assert names(tmp_path / "cache") == "0" and names(tmp_path / "theirs") == "0 1"


def test_a_new_build_evicts_the_least_recently_used(project, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    used = ferrule.build(project.folder)
    age(used, 2 * HOUR)
    fill(used.parent, 500)
    library = project.load()
    age(used, HOUR / 2 if used.stat().st_mtime > time.time() - 60 else 2 * HOUR)
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    ferrule.build(project.folder)
    assert len(os.listdir(used.parent)) == 500 and used.is_dir() and not (used.parent / "498").exists()
    shutil.rmtree(used)
    assert library.scale(torch.ones(1)).item() == 2


@pytest.mark.slow
def test_the_sources_of_inline_libraries_are_bounded_too(project, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    fill(cache.cache_folder() / "inline", 500)
    manifest = MANIFEST.replace("    reference: reference.py:scale\n", "")
    ferrule.load_inline(*(text.replace("NS", project.namespace) for text in (manifest, KERNEL)))
    assert len(os.listdir(cache.cache_folder() / "inline")) == 500

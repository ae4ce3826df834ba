"""Bounds a cache folder. Each direct child is an entry, and its modification time is its last use.

A child whose name starts with a dot is being written or removed, and is left alone for a day.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_ABANDONED_AFTER = 24 * 3600


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Orders a use and a removal. A file system without locks goes without."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(handle)


def mark_used(entry: Path) -> None:
    """Call it before reading the entry. One that is gone, or in a read-only cache, is left as it is."""
    with contextlib.suppress(OSError), _locked(entry.parent):
        os.utime(entry)


def _size(entry: Path) -> int:
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(entry) for name in names]
    return sum(os.lstat(path).st_size for path in paths or [str(entry)])


def _remove(entry: Path, last_use: float) -> None:
    """Renames first, so that nobody finds an entry that is partly gone."""
    trash = entry.with_name(f".old-{uuid.uuid4().hex}")
    with _locked(entry.parent):
        if entry.lstat().st_mtime != last_use:
            return
        entry.rename(trash)
    if trash.is_dir() and not trash.is_symlink():
        shutil.rmtree(trash, ignore_errors=True)
    else:
        trash.unlink()


def evict(folder: Path, most_entries: int, most_bytes: int, *, spare_seconds: float = 0) -> None:
    """Removes the least recently used entries until the rest are within both limits. It raises no OSError.

    It spares the newest entry, and those used in the last `spare_seconds`, which a process may be reading.
    """
    uses: dict[Path, float] = {}
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            with contextlib.suppress(OSError):
                uses[entry] = entry.lstat().st_mtime
    now, count, size = time.time(), 0, 0
    for entry in sorted(uses, key=uses.__getitem__, reverse=True):
        age = now - uses[entry]
        with contextlib.suppress(OSError):
            if entry.name.startswith("."):
                if age > _ABANDONED_AFTER:
                    _remove(entry, uses[entry])
                continue
            count, size = count + 1, size + _size(entry)
            if count > 1 and (count > most_entries or size > most_bytes) and abs(age) >= spare_seconds:
                _remove(entry, uses[entry])

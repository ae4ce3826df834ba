"""Replaces several files of a folder at once, so that a reader finds all the old ones or all the new.

Each name first becomes a symbolic link to its old file, through one link that they all share. One rename
turns that to the new files, which then take the links' places."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

WORK = ".ferrule-save"  # a save that was killed leaves it, and the next one clears it
_LAST = Path("config.json")


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # not every file system can flush a folder
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # nor lock one
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a child that was forked meanwhile would keep the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _link(work: Path, place: Path, target: str) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(place)


def _move_without_links(work: Path, names: Collection[Path]) -> None:
    """The folder has no config until it is whole, so a mixture does not load."""
    (work.parent / _LAST).unlink(missing_ok=True)
    for name in sorted(names, key=_LAST.__eq__):
        if (work / "new" / name).exists():
            (work / "new" / name).replace(work.parent / name)
        else:
            (work.parent / name).unlink(missing_ok=True)


def _switch(work: Path, outdated: Collection[str]) -> None:
    folder = work.parent
    stale = {
        path.relative_to(folder) for pattern in outdated for path in folder.glob(pattern) if path.is_file()
    }
    names = sorted(_files(work / "new") | stale)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        (work / "current").symlink_to("old")
    except OSError:
        return _move_without_links(work, names)
    for name in [name for name in names if (folder / name).exists()]:
        (old := work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link((folder / name).resolve(), old)
        except OSError:
            _flush(Path(shutil.copy2(folder / name, old)))
    _flush(work, *work.glob("old"))
    for name in names:
        _link(work, folder / name, os.path.relpath(work / "current" / name, (folder / name).parent.resolve()))
    _flush(*{(folder / name).parent for name in names})
    _link(work, work / "current", "new")
    _flush(work)


def _clear(work: Path) -> None:
    """Whichever files the links lead to take their places."""
    for name in _files(work / "old") | _files(work / "new"):
        place, current = work.parent / name, work / "current" / name
        if not (place.is_symlink() and work.name in place.readlink().parts):
            continue
        if current.exists():
            current.replace(place)
            continue
        place.unlink()
        with contextlib.suppress(OSError):
            os.removedirs(place.parent)
    _flush(work.parent)
    shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def replacing(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Gives a folder to write in. Once all is on the disk, its files replace those of `folder`, and the
    others that match a pattern in `outdated` go."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} must be a folder, but it is a file")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if not folder.exists():
            stack.enter_context(_locked(folder.parent))
        if is_new := not folder.exists():  # another save may have made it meanwhile
            work = folder.parent / f"{WORK}-{zlib.crc32(os.fsencode(folder.name)):08x}"
        else:
            stack.enter_context(_locked(folder))
            work = folder / WORK
        _clear(work)
        stack.callback(_clear, work)
        (new := work / "new").mkdir(parents=True)
        yield new
        _flush(new, *new.rglob("*"))
        if is_new:
            new.rename(folder)
        else:
            _switch(work, outdated)

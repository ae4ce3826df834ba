"""What a build depends on: the files that its tools read, and the places where one would take their place."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_HAS_INCLUDE = re.compile(rb"""__has_include(?:_next)?\s*\(\s*[<"]([^>"\n\0]+)""")
# Files that the tools read and do not list.
_UNLISTED = re.compile(
    r"(?:^@|,@|--version-script[=, ]|--dynamic-list[=, ]|^-?-specs=|(?:^|,)-T[, ]?)([^,]+)"
)


def _first_missing(folder: Path, name: Path) -> Path:
    """Many headers are ruled out by one missing folder."""
    for part in name.parts:
        if not os.path.isdir(folder):
            break
        folder /= part
    return folder


def _candidates(folders: Iterable[Path], names: set[Path]) -> set[Path]:
    return {_first_missing(folder, name) for folder in folders for name in names}


def folders_after(option: str, flags: Sequence[str], base: Path) -> list[Path]:
    words = [word for flag in flags for word in (flag.split(",")[1:] if flag.startswith("-Wl,") else [flag])]
    pairs = zip(["", *words], words, strict=False)
    return [
        base / (b if a == option else b.removeprefix(option))
        for a, b in pairs
        if a == option or (b != option and b.startswith(option))
    ]


def named_in(flags: Sequence[str], base: Path) -> set[Path]:
    pairs = [*flags, *(f"{a} {b}" for a, b in itertools.pairwise(flags) if a == "-T")]
    return {base / name for flag in pairs for name in _UNLISTED.findall(flag)}


def of_compiler(rules: Iterable[Path], report: str, more_folders: Iterable[Path], base: Path) -> set[Path]:
    """`rules` are its rules for make, and `report` is what it says with -v."""
    texts = [os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(":")[2] for rule in rules]
    words = {word for text in texts for word in re.findall(r"(?:\\ |\S)+", text)}
    read = {base / re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words}
    searched = re.findall(
        r"^ (.+)$", report.partition("search starts here")[2].partition("End of search list")[0], re.M
    )
    searched += re.findall(r'^ignoring nonexistent directory "(.+)"$', report, re.M)
    # It shortens the paths of system headers.
    folders = {
        Path(form)
        for name in (*searched, *more_folders)
        for form in (base / name, os.path.realpath(base / name))
    }
    own = {path for path in read if base in path.parents}
    folders |= {path.parent for path in own}  # for a name in quotes
    names = {path.relative_to(folder) for path in read for folder in path.parents if folder in folders}
    names |= {Path(os.fsdecode(name)) for path in own for name in _HAS_INCLUDE.findall(path.read_bytes())}
    return read | _candidates(folders, names)


def traced(listing: str, base: Path) -> set[Path]:
    """The files in a linker's --trace, which may put a name, or an archive's member, in parentheses."""
    lines = listing.splitlines()
    names = {*lines, *(part.strip() for line in lines for part in re.split(r"[()]", line))}
    return {base / name for name in names if os.path.isfile(base / name)}


def of_linker(read: set[Path], folders: Iterable[Path]) -> set[Path]:
    libraries = [path for path in read if path.name.startswith("lib") and path.suffix in (".a", ".so")]
    names = {Path(path.stem + suffix) for path in libraries for suffix in (".a", ".so")}
    return read | _candidates({*folders, *(path.parent for path in libraries)}, names)

"""The library ABI that this release reads, and its refusal of a newer one."""

from __future__ import annotations

import sys

ABI_VERSION = 3


def too_new(library: object, version: int) -> str:
    return (
        f"{library} was built for library ABI version {version}, but this Ferrule reads versions up to "
        f"{ABI_VERSION}; upgrade Ferrule or rebuild the library"
    )


class _NewerAbi:
    """Last among the finders, so it sees only the ABI modules that this release does not have."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        version = name.removeprefix("ferrule._abi")
        if version != name and version.isdecimal():
            raise ImportError(too_new("this library", int(version)), name=name)


def explain_newer_abis() -> None:
    sys.meta_path.append(_NewerAbi())

"""The folder of a built library, and that of a bundle, which holds one."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

RECORD = "record.json"  # only in the cache
# A bundle's two packages, and the one line in which its library's module differs from a plain one.
LIBRARY, RUNTIME = "_library", "_ferrule"
PLAIN_IMPORT, BUNDLED_IMPORT = b"\nimport ferrule._abi1 as _fr\n", b"\nfrom .._ferrule import _abi1 as _fr\n"


def library_in(folder: Path) -> Path | None:
    """The built library that the folder is, or that it bundles."""
    for place in (folder, folder / LIBRARY):
        if (place / "library.json").is_file() and (place / "__init__.py").is_file():
            return place
    return None


def is_built_library(folder: Path) -> bool:
    return library_in(folder) is not None


def digest_of(folder: Path) -> str:
    """Of all the code in a built library."""
    paths = [folder / "__init__.py", *folder.glob("lib*_ops.so"), *folder.glob("references/*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def shared_libraries(folder: Path) -> dict[Path, str]:
    """The digests of those that a library in the cache was linked to, other than the system's."""
    record = json.loads((folder / RECORD).read_bytes()) if (folder / RECORD).is_file() else {}
    return {Path(name): digest for name, digest in record.get("shared libraries", {}).items()}

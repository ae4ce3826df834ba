"""Where the compiled parts of the package are."""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path

# A bundle has a copy of this package under a name of its own. COPY keeps what it registers apart.
PACKAGE = __name__.removesuffix("._build.paths")
COPY = "" if PACKAGE == "ferrule" else "_" + hashlib.sha256(PACKAGE.encode()).hexdigest()[:8]
BUNDLED_RUNTIME = "libferrule_bundle.so"


@functools.cache
def prefix() -> Path:
    # An editable install keeps the Python in the checkout, and the rest in site-packages.
    for folder in [Path(__file__).parent, *(Path(entry) / "ferrule" for entry in sys.path)]:
        if (folder / "native/lib/libferrule.so").is_file():
            return folder.resolve() / "native"
    raise ImportError("Ferrule's compiled parts are missing; install the package with pip")


def shared_object(name: str) -> Path:
    return Path(__file__).parents[1] / BUNDLED_RUNTIME if COPY else prefix() / f"lib/lib{name}.so"


def include_path() -> str:
    """The folder to give a C compiler with -I, for <ferrule/kernel.h> and the rest."""
    return str(prefix() / "include")


def cmake_prefix_path() -> str:
    """The folder to put in CMAKE_PREFIX_PATH, for find_package(Ferrule)."""
    return str(prefix())


def builtin_library() -> Path:
    return prefix() / "lib/ferrule/ops"


def builtin_cuda_manifest() -> Path:
    return prefix() / "share/ferrule/ops/cuda.yaml"

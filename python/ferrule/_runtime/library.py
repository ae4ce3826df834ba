"""A built library's shared object, opened, and the functions that its operators make up."""

from __future__ import annotations

import ctypes as c
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrule._build.folders import digest_of, shared_libraries
from ferrule._runtime import abi, nodes
from ferrule._runtime.operators import Declared

_opened: dict[Path, bytes] = {}
_copies: dict[tuple[Path, bytes], abi.Library] = {}
_linked: dict[str, tuple[Path, str]] = {}  # by file name


def _open(path: Path) -> tuple[abi.Library, bytes]:
    """The loader knows a library by its path, so one that was rebuilt in place is opened through a copy."""
    code = path.read_bytes()
    digest = hashlib.sha256(code).digest()
    if _opened.setdefault(path, digest) == digest:
        return abi.open_library(str(path)), digest
    if (path, digest) not in _copies:
        with tempfile.NamedTemporaryFile(prefix=digest.hex()[:16], suffix=".so") as copy:
            copy.write(code)
            copy.flush()
            _copies[path, digest] = abi.open_library(copy.name)
    return _copies[path, digest], digest


def _check_linked(folder: Path) -> None:
    """The loader takes any shared library of the right name that it has open already."""
    for path, digest in shared_libraries(folder).items():
        first, loaded = _linked.setdefault(path.name, (path, digest))
        if loaded != digest and (
            first == path or os.fsencode(path) + b"\n" not in Path("/proc/self/maps").read_bytes()
        ):
            raise RuntimeError(
                f"the library links {path}, but this process has loaded another {path.name}, from "
                f"{first.parent}, which it would run instead. Restart Python."
            )


class Built:
    def __init__(self, folder: Path, shared_object: str) -> None:
        self.folder = folder
        self.native, code = _open(folder / shared_object)
        self.origin = folder, code
        _check_linked(folder)
        self.digest = digest_of(folder)
        self.ops = {op.contents.name.decode(): op.contents for op in self.native.ops[: self.native.op_count]}


class Hosted(Built):
    """For a host other than PyTorch, which has no generated module to go by."""

    def __init__(self, folder: Path) -> None:
        self.description = json.loads((folder / "library.json").read_bytes())
        super().__init__(folder, f"lib{self.description['name']}_ops.so")
        with abi.context() as ctx:
            ctx.check(nodes.hosts().fr_check_hostable(ctx, c.byref(self.native)))
        if self.description["extends"]:
            raise RuntimeError(f"the library in {folder} only adds kernels to another; load that one")

    @functools.cached_property
    def functions(self) -> dict[str, list[Declared]]:
        """The overloads of each, in order."""
        functions: dict[str, list[Declared]] = {}
        for entry in self.description["ops"]:
            if any(self.ops[entry["name"]].kernels) or not entry.get("optional"):
                out = self.ops[entry["out"]] if entry["out"] else None
                functions.setdefault(entry["function"], []).append(
                    Declared(self.ops[entry["name"]], entry, out)
                )
        return functions

    def fill(self, module: dict[str, Any], make: Callable[[str, list[Declared]], object]) -> None:
        module.update({name: make(name, overloads) for name, overloads in self.functions.items()})
        module.update(__all__=[*self.functions], _fr_library=self)
        module["__doc__"] = (
            self.description["doc"] or f"The operators of the {self.description['name']} library."
        )

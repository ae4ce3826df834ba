"""Opens built libraries as modules."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from ferrule._build import inline
from ferrule._build.cache import StrPath, find_library, manifest_of
from ferrule._build.folders import BUNDLED_IMPORT, PLAIN_IMPORT, digest_of, is_built_library
from ferrule._build.paths import builtin_cuda_manifest, builtin_library
from ferrule._runtime.versions import ABI_VERSION, too_new
from ferrule._torch.library import loaded_for
from ferrule._torch.owners import Owner, calling_module
from ferrule._torch.registry import lock


def _open(folder: Path, name: str | None = None) -> ModuleType:
    description = json.loads((folder / "library.json").read_bytes())
    if description["abi_version"] > ABI_VERSION:
        raise RuntimeError(too_new(folder, description["abi_version"]))
    source = folder / "__init__.py"
    if name is None:
        digest = hashlib.sha256(bytes(folder) + digest_of(folder).encode())
        name = f"_ferrule_{description['name']}_{digest.hexdigest()[:12]}"
    with lock:
        if name in sys.modules:
            sys.modules[name]._fr_library.register()
            return sys.modules[name]
        module = ModuleType(name)
        module.__file__ = str(source)
        code = source.read_bytes().replace(BUNDLED_IMPORT, PLAIN_IMPORT, 1)
        exec(compile(code, source, "exec", dont_inherit=True), vars(module))
        sys.modules[name] = module
        return module


def load_extended(folder: Path, given: Path, namespace: str | None = None) -> None:
    """A manifest that extends another needs its operators. A built library cannot say where they are."""
    description = json.loads((folder / "library.json").read_bytes())
    if description.get("extends") and description["name"] != "ferrule" and not is_built_library(given):
        load((given if given.is_dir() else given.parent) / description["extends"], namespace)


def _load(folder: Path, given: Path, owner: Owner, namespace: str | None = None) -> ModuleType:
    load_extended(folder, given, namespace)
    loaded_for[folder.resolve()] = owner
    return load_builtins() if folder == builtin_library() else _open(folder)


def register(folder: Path, given: StrPath, namespace: str | None, caller: str | None) -> ModuleType:
    """Of the library that was built in `folder`, for the module that asked for `given`."""
    return _load(
        folder, Path(os.path.expanduser(given)), Owner(manifest_of(folder) or folder, caller), namespace
    )


def load(path: StrPath, namespace: str | None = None) -> ModuleType:
    return register(find_library(path, namespace), path, namespace, calling_module())


def load_inline(manifest: str, source: str | Mapping[str, str], *, debug: bool = False) -> ModuleType:
    """`load`, for a manifest and its C source as text, such as a notebook has.

    For several files, another language or a reference, `source` is a dict from file names to texts.
    """
    folder, unlisted = inline.write(manifest, source)
    return _load(find_library(folder, None, unlisted, debug), folder, Owner(None, calling_module()))


@functools.cache
def load_builtins() -> ModuleType:
    return _open(builtin_library(), "ferrule.ops")


def load_cuda_kernels() -> None:
    """Give the built-in operators their CUDA kernels, in place of their references on that device.

    The first call builds them, which needs nvcc. Later ones, in any process, find them in the build cache.
    """
    load(builtin_cuda_manifest())

"""Opens built libraries as modules."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from ferrule._build import inline
from ferrule._build.cache import StrPath, find_library, is_built_library, manifest_of
from ferrule._build.paths import builtin_cuda_manifest, builtin_library
from ferrule._runtime.versions import ABI_VERSION, too_new
from ferrule._torch.library import digest_of, loaded_for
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
        exec(compile(source.read_bytes(), source, "exec", dont_inherit=True), vars(module))
        sys.modules[name] = module
        return module


def load_extended(folder: Path, given: Path) -> None:
    """A manifest that extends another needs its operators. A built library cannot say where they are."""
    description = json.loads((folder / "library.json").read_bytes())
    if description.get("extends") and description["name"] != "ferrule" and not is_built_library(given):
        load((given if given.is_dir() else given.parent) / description["extends"])


def _load(folder: Path, given: Path, owner: Owner) -> ModuleType:
    load_extended(folder, given)
    loaded_for[folder.resolve()] = owner
    return load_builtins() if folder == builtin_library() else _open(folder)


def load(
    path: StrPath, *, namespace: str | None = None, sources: Iterable[StrPath] = (), debug: bool = False
) -> ModuleType:
    """Register a library's operators with PyTorch, and return a module of typed functions.

    `path` is a manifest, a folder with an ops.yaml, or a built library. A manifest is built unless the cache
    has it, and loading it again after an edit replaces its kernels in this process. `debug` builds it for a
    debugger.
    """
    folder = find_library(path, namespace, sources, debug)
    place = manifest_of(folder) or folder
    return _load(folder, Path(os.path.expanduser(path)), Owner(place, calling_module()))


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

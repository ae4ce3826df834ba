"""`ferrule.load`, which imports only the framework that it is asked for."""

from __future__ import annotations

import hashlib
import importlib
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from ferrule._build.cache import StrPath, find_library
from ferrule._build.folders import digest_of
from ferrule._runtime.versions import explained

_HOMES = {"torch": "_torch.load", "numpy": "_numpy", "jax": "jax"}
_lock = threading.RLock()


def _module(folder: Path, framework: str, home: ModuleType) -> ModuleType:
    code = bytes(folder) + digest_of(folder).encode() + (folder / "library.json").read_bytes()
    name = f"_ferrule_{framework}_{hashlib.sha256(code).hexdigest()[:12]}"
    with _lock:
        if name not in sys.modules:
            module = ModuleType(name)
            home.fill(vars(module), folder)
            sys.modules[name] = module
    return sys.modules[name]


def load(
    path: StrPath,
    *,
    framework: str = "torch",
    namespace: str | None = None,
    sources: Iterable[StrPath] = (),
    debug: bool = False,
) -> ModuleType:
    """Return a module of a library's functions. For PyTorch, its operators are registered too.

    `path` is a manifest, a folder with an ops.yaml, a built library, or "builtin". A manifest is built unless
    the cache has it, and loading it again after an edit replaces its kernels in PyTorch.

    framework: "torch", "numpy" or "jax", whose arrays the functions take and give.
    namespace: register the operators under this name.
    sources: those that the manifest does not list.
    debug: build it for a debugger.
    """
    if framework not in _HOMES:
        raise ValueError(f"framework must be one of {', '.join(map(repr, _HOMES))}, got {framework!r}")
    try:
        home = importlib.import_module(f"ferrule.{_HOMES[framework]}")
    except ModuleNotFoundError as error:
        raise explained(error) from None
    folder = find_library(path, namespace, sources, debug)
    if framework == "torch":
        return home.register(folder, path, namespace, sys._getframe(1).f_globals.get("__name__"))
    return _module(folder, framework, home)

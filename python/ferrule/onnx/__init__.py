"""Models with Ferrule's operators, in ONNX. Only exporting needs PyTorch."""

from __future__ import annotations

import ctypes as c
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from ferrule._build.folders import library_in
from ferrule._build.paths import COPY, PACKAGE
from ferrule._runtime import nodes
from ferrule._runtime.library import Hosted

__all__ = ["export", "register"]


def export(
    model: Any, args: Any, path: str | os.PathLike[str], operators: str = "custom", **options: Any
) -> Any:
    """Write a module as an ONNX file, and return PyTorch's ONNXProgram.

    operators: "custom" makes each declared operator a node that its C kernel runs, and "reference" makes it
        the standard nodes of its reference, which need nothing of Ferrule.
    options: those of torch.onnx.export, such as `kwargs`, `dynamic_shapes` and `input_names`.
    """
    if operators not in ("custom", "reference"):
        raise ValueError(f'operators must be "custom" or "reference", got {operators!r}')
    from ferrule.onnx.graph import write

    return write(model, args, os.path.expanduser(path), operators, options)


def _native(library: Any) -> Any:
    if isinstance(library, ModuleType):
        if "_fr_library" in vars(library):
            return library._fr_library.native
        library = Path(library.__file__ or "").parent
    # A bundle cannot build.
    find = library_in if COPY else importlib.import_module(f"{PACKAGE}._build.cache").find_library
    return Hosted(find(library) or Path(library)).native


def register(session_options: Any, library: ModuleType | str | os.PathLike[str]) -> None:
    """Let the sessions that are made with these SessionOptions run a library's nodes.

    `library` is what `ferrule.load` takes, such as "builtin", or a module that it has given.
    """
    nodes.hosts().fr_onnx_choose(c.addressof(_native(library)))
    session_options.register_custom_ops_library(nodes.HOSTS)

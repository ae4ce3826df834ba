"""Notices the kernels that others register for our operators, which a call of the twin would pass by.

The dispatcher tells nobody of a new kernel, so this looks after each of PyTorch's two ways to add one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ferrule._torch import private

# The twin sends a call that reaches one of these keys to the public operator anyway.
_FORWARDED = ("FuncTorch", *private.WATCHING_KEYS)

_observers: dict[str, Callable[[], None]] = {}


def exist(name: str) -> bool:
    return any(not key.startswith(_FORWARDED) for key in private.keys_of_other_kernels(name))


def observe(name: str, observer: Callable[[], None]) -> None:
    """Calls `observer` whenever the operator may have got a kernel."""
    _observers[name] = observer


_impl, _load_library = torch.library.Library.impl, torch.ops.load_library


@functools.wraps(_impl)
def _observed_impl(self: torch.library.Library, op_name: Any, *args: Any, **kwargs: Any) -> None:
    _impl(self, op_name, *args, **kwargs)  # type: ignore[no-untyped-call]
    name = op_name if isinstance(op_name, str) else op_name.name()
    observer = _observers.get(f"{self.ns}::{name.rpartition('::')[2].removesuffix('.default')}")
    if observer:
        observer()


@functools.wraps(_load_library)
def _observed_load_library(path: Any) -> None:
    _load_library(path)  # type: ignore[no-untyped-call]
    for observer in list(_observers.values()):
        observer()


torch.library.Library.impl = _observed_impl  # type: ignore[method-assign]
torch.ops.load_library = _observed_load_library  # type: ignore[method-assign]

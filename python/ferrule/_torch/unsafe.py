"""Marks on storage that no operator may touch, as after a memory fault.

They are one hook, in place only while some storage is marked, so unmarked programs pay the hooks' one branch.
"""

from __future__ import annotations

import threading
import weakref

import torch

from ferrule._torch.hooks import Call, Hook, add_hook
from ferrule._torch.signature import tensors

# PyTorch keeps one Python object for a storage as long as the storage lives, so its id is the storage's.
_marks: dict[int, weakref.finalize] = {}  # type: ignore[type-arg]
_lock = threading.RLock()
_hook: list[Hook] = []


def _refuse_marked(call: Call) -> None:
    for name, value in call.arguments.items():
        if not all(is_safe(tensor) for tensor in tensors(value)):
            raise RuntimeError(
                f"{call.name.partition('::')[2]}: {name} must be safe to use, but its storage is marked "
                "unsafe"
            )


def _unmark(key: int) -> None:
    with _lock:
        finalizer = _marks.pop(key, None)
        if finalizer:
            finalizer.detach()
        if _hook and not _marks:
            _hook.pop().remove()


def mark_unsafe(tensor: torch.Tensor) -> None:
    """Make every Ferrule operator refuse this tensor's storage, until mark_safe or the storage's end."""
    storage = tensor.untyped_storage()
    with _lock:
        if id(storage) not in _marks:
            _marks[id(storage)] = weakref.finalize(storage, _unmark, id(storage))
            _marks[id(storage)].atexit = False
        if not _hook:
            _hook.append(add_hook(before=_refuse_marked))


def mark_safe(tensor: torch.Tensor) -> None:
    """Remove the mark from this tensor's storage, and so from all its views."""
    _unmark(id(tensor.untyped_storage()))


def is_safe(tensor: torch.Tensor) -> bool:
    """Whether this tensor's storage is free of `mark_unsafe`'s mark."""
    return id(tensor.untyped_storage()) not in _marks

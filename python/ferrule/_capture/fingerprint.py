"""A guard's state by value, for another process to compare. What has no known value is refused."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import hashlib
import logging
import marshal
import os
import re
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture.guard import LIBRARIES, Guard, has_state, is_trusted, place_of
from ferrule._torch import private

_ATOMS = {
    int,
    float,
    complex,
    bool,
    str,
    bytes,
    type(None),
    range,
    slice,
    type(...),
    re.Pattern,
    torch.dtype,
    torch.device,
    torch.Size,
}
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(vars(collections.namedtuple("Pair", "a"))["a"]),
)
_WRAPPED = ("func", "args", "keywords", "__func__", "__self__", "fget")
_WRAPPERS = (
    functools.partial,
    types.MethodType,
    property,
    staticmethod,
    classmethod,
    functools.cached_property,
)
_UNREAD = private.MODULE_ATTRIBUTES - {"training", "_parameters", "_buffers", "_modules"}
_MOST_DEPTH = 60

# Attributes that differ in each process and that no `forward` reads, which a model's library may add.
random_names: set[str] = set()


class Opaque(Exception):
    pass


def _is_librarys(home: Any) -> bool:
    return type(home) is str and (home.partition(".")[0] in LIBRARIES or is_trusted(home))


class Fingerprint:
    """`objects` are in an order that is the same wherever the digest is."""

    def __init__(self, guard: Guard, key: Any) -> None:
        self.guard, self.objects = guard, list[Any]()
        self.numbers: dict[int, int] = {}
        self.words: list[Any] = []
        self._tables_done = 0
        self.add(key)

    def digest(self) -> str:
        """Of what the guard holds by now."""
        g = self.guard
        for table in g.live[self._tables_done :]:
            self.add(table)
        self._tables_done = len(g.live)
        self.add(
            [
                (*g.names, *g.values),
                [value for _, value in g.cells],
                [hooks for _, hooks in g.hooks],
                [probe() for probe in g.probes],
            ]
        )
        codes = [
            f.__code__
            for f in self.objects
            if type(f) is types.FunctionType and place_of(f.__code__) in g.ran
        ]
        # Version 2 of marshal does not depend on counts of references.
        self.words += [marshal.dumps(code, 2) for code in codes]
        for name in sorted({file for file, *_ in g.ran if os.path.isfile(file)}):
            status = os.stat(name)
            self.words.append((name, status.st_size, status.st_mtime_ns))
        return hashlib.sha256(repr(self.words).encode(errors="backslashreplace")).hexdigest()[:32]

    def add(self, value: Any, depth: int = 0) -> None:
        kind, words = type(value), self.words
        if kind in _ATOMS:
            words.append(value.pattern if kind is re.Pattern else value)
        elif kind is not tuple and id(value) in self.numbers:
            words.append([self.numbers[id(value)]])
        elif depth > _MOST_DEPTH:
            raise Opaque("its state is nested too deeply")
        else:
            if kind is not tuple:
                self.numbers[id(value)] = len(self.objects)
                self.objects.append(value)
            parts = self._parts(value)
            words.append((kind.__qualname__, len(parts)))
            for part in parts:
                if type(part) in _ATOMS and type(part) is not re.Pattern:
                    words.append(part)
                else:
                    self.add(part, depth + 1)

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return value.__module__, *place_of(value.__code__), vars(value).get("__wrapped__")
        if kind is types.MappingProxyType:  # a class's
            return [
                p for name, item in value.items() if not _is_bookkeeping(name, item) for p in (name, item)
            ]
        if isinstance(value, Tensor):
            return (
                (value.shape, value.dtype, *value.stride())
                if private.is_real(value) and value.layout == torch.strided
                else self._refuse(value)
            )
        if isinstance(value, dict):
            skipped = _UNREAD if "_modules" in value else random_names
            return [p for pair in dict.items(value) if pair[0] not in skipped for p in pair]
        if isinstance(value, list | tuple | collections.deque):
            return value
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, type):
            return value.__module__, value.__qualname__, *value.__bases__
        if isinstance(value, nn.Module):
            return kind, *map(
                len, private.forward_hooks(value)
            )  # its tables are among the guard's, if the call can have used it
        if isinstance(value, types.ModuleType):
            return (value.__name__,)
        if isinstance(value, _WRAPPERS):
            return [getattr(value, name, None) for name in _WRAPPED]
        if isinstance(value, enum.Enum):
            return kind, value.name, value.value
        if kind is types.BuiltinFunctionType:
            return value.__module__, value.__name__, None if value.__module__ else value.__self__
        if isinstance(value, (*_DESCRIPTORS, logging.Logger, contextvars.ContextVar)):
            return ()
        if hasattr(kind, "cache_info"):  # what a library remembers follows from its version
            return (value.__wrapped__,) if _is_librarys(value.__module__) else self._refuse(value)
        if kind is types.SimpleNamespace or (
            has_state(kind)
            and kind.__flags__ & _PYTHON_CLASS
            and kind.__basicsize__ <= _Plain.__basicsize__
            and hasattr(value, "__dict__")
        ):
            return kind, vars(value)
        home = kind.__module__.partition(".")[0]
        return (kind,) if home in (*LIBRARIES, "typing") or kind in _STATELESS else self._refuse(value)

    def _refuse(self, value: Any) -> Any:
        raise Opaque(f"its state has a {type(value).__module__}.{type(value).__qualname__}")


class _Plain:
    """An object that is larger has state outside its dict."""


def _is_bookkeeping(name: Any, value: Any) -> bool:
    return name == "_abc_impl" or (
        type(name) is str
        and name.startswith("__")
        and not isinstance(value, (types.FunctionType, *_WRAPPERS))
    )


_PYTHON_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_STATELESS = {object, type(sys.modules["_thread"].allocate_lock())}

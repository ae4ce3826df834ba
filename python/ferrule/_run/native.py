"""The C interface of an exported model, over NumPy's arrays."""

from __future__ import annotations

import contextlib
import ctypes as c
import functools
import json
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy

from ferrule._build.paths import builtin_library
from ferrule._runtime import abi
from ferrule._runtime.abi import integer, pointer, status, text

Array = numpy.ndarray[Any, Any]
_DTYPES = {n: numpy.dtype(name) for n, name in enumerate(abi.DTYPES) if name in numpy.sctypeDict}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}


class _Named(c.Structure):
    _fields_ = (("name", text), ("tensor", abi.Tensor))


class _Results(c.Structure):
    _fields_ = (("data", c.POINTER(_Named)), ("size", c.c_int64), ("form", text))


lib = abi.declare(
    abi.lib,
    fr_standalone_threads=[integer, integer],
    fr_model_open=[pointer, pointer, text, pointer, c.c_uint],
    fr_model_close=[None, pointer],
    fr_session_new=[pointer, pointer, pointer],
    fr_session_free=[None, pointer],
    fr_session_run=[status, pointer, pointer, text, pointer, c.c_int64, pointer],
)
HOST = lib.fr_standalone_host()


class _Owner:
    """A context, which lives as long as an array shows one of its results."""

    def __init__(self) -> None:
        self.ctx, self._free = abi.Context(lib.fr_context_new(HOST)), lib.fr_context_free
        if not self.ctx.value:
            raise MemoryError

    def __del__(self) -> None:
        self._free(self.ctx)


class _Memory:
    def __init__(self, owner: _Owner, tensor: abi.Tensor) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (tensor.data, False),
            "shape": tuple(tensor.sizes[: tensor.rank]),
            "typestr": _DTYPES[tensor.dtype].str,
            "version": 3,
        }


_parse = functools.lru_cache(256)(json.loads)


def _filled(form: dict[str, Any], arrays: list[Array]) -> Any:
    ((kind, content),) = form.items()
    if kind == "dict":
        return {key: _filled(item, arrays) for key, item in content.items()}
    if kind in ("tuple", "list"):
        items = [_filled(item, arrays) for item in content]
        return items if kind == "list" else tuple(items)
    return arrays[content] if kind == "tensor" else content


def _argument(name: str, array: Array) -> _Named:
    if array.dtype not in _NUMBERS:
        raise TypeError(f"{name} must be an array of numbers in this machine's byte order, got {array.dtype}")
    sizes = (c.c_int64 * array.ndim)(*array.shape)
    return _Named(name.encode(), (array.ctypes.data, _NUMBERS[array.dtype], array.ndim, sizes))


class Session:
    def __init__(self, model: int) -> None:
        with abi.context(HOST) as ctx:
            self.address = lib.fr_session_new(ctx, model)
            ctx.check(not self.address, MemoryError)

    def run(self, function: str, arrays: Mapping[str, Array]) -> Any:
        dense = [a if a.flags.carray else a.copy() for a in arrays.values()]
        arguments = (_Named * len(dense))(*map(_argument, arrays, dense))
        owner, results = _Owner(), _Results()
        failed = lib.fr_session_run(
            owner.ctx, self.address, function.encode(), arguments, len(dense), c.byref(results)
        )
        if failed:
            raise ValueError(lib.fr_error(owner.ctx).decode(errors="replace"))
        made = [numpy.asarray(_Memory(owner, results.data[i].tensor)) for i in range(results.size)]
        return _filled(_parse(results.form), made)


def _close(model: int, sessions: list[Session]) -> None:
    for session in sessions:
        lib.fr_session_free(session.address)
    lib.fr_model_close(model)


class Programs:
    def __init__(self, folder: Path, trusts_libraries: bool) -> None:
        libraries = abi.library_list([abi.open_library(str(builtin_library() / "libferrule_ops.so"))])
        with abi.context(HOST) as ctx:
            self.address = lib.fr_model_open(ctx, os.fsencode(folder), libraries, bool(trusts_libraries))
            ctx.check(not self.address, ValueError)
        self._idle: list[Session] = []
        weakref.finalize(self, _close, self.address, self._idle).atexit = False

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """One that no other thread has."""
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self.address)
        try:
            yield session
        finally:
            self._idle.append(session)

"""Runs a gradient's formula so that it cannot change what it is given, which other branches may hold too."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ferrule._torch import private
from ferrule._torch.signature import map_tensors, storages, tensors

# Below this, copying costs less than watching each of the formula's operations.
WATCHED_BYTES = 1 << 19
_READERS = {"torch", "T", "mT", "shape", "dtype", "device", "ndim", "float", "double", "len", "int"}
_writers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class _Write(BaseException):
    pass


class _Watch(private.EagerMode):
    def __init__(self, protected: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.protected = protected

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.protected.isdisjoint(storages(private.written_by(func, args, kwargs or {}))):
            raise _Write
        return func(*args, **kwargs or {})


def _only_reads(name: str, function: Any, namespace: str) -> bool:
    """Of a name in a formula. PyTorch marks the methods that write with an underscore."""
    if name != "torch" and name in function.__globals__:
        return _is_functional(f"{namespace}::{name}")
    is_method = hasattr(torch.Tensor, name) and hasattr(torch.ops.aten, name) and name != "backward"
    return name in _READERS or (is_method and name == name.strip("_"))


def _is_functional(name: str) -> bool:
    if not (op := private.find_operator(name)):
        return False
    return not any(
        p.alias_info and p.alias_info.is_write and p.name != "out"
        for overload in op.overloadpacket.overloads()
        for p in private.schema_of(getattr(op.overloadpacket, overload)).arguments
    )


def cannot_write(function: Any, namespace: str) -> bool:
    """Whether a formula, which is one expression, has only arithmetic and calls that write nothing."""
    code = function.__code__
    keywords = {word for constant in code.co_consts if isinstance(constant, tuple) for word in constant}
    return "out" not in keywords and all(_only_reads(name, function, namespace) for name in code.co_names)


def _has_memory(t: torch.Tensor) -> bool:
    return private.is_real(t) and t.layout == torch.strided and not private.is_batched_gradient(t)


def unshared(gradients: Any, values: list[Any]) -> Any:
    """Autograd may keep a view as a leaf's `grad`, and add to it later. Two leaves would then share one."""
    taken, starts = storages([*filter(_has_memory, tensors(values))]), set[int]()

    def own(t: torch.Tensor) -> torch.Tensor:
        if not _has_memory(t):
            return t
        if private.storage_of(t) in taken or t.data_ptr() in starts:
            return t.clone()
        starts.add(t.data_ptr())
        return t

    return map_tensors(own, gradients)


def call_reader(function: Callable[..., Any], values: list[Any]) -> Any:
    """For a formula that cannot write. Its usual result is one new tensor."""
    if torch.compiler.is_dynamo_compiling():
        return call_read_only(function, values)
    result = function(*values)
    try:
        for value in values:
            if isinstance(value, torch.Tensor) and private.is_alias_of(result, value):
                break
        else:
            return result
    except (TypeError, RuntimeError):  # it is several, or one has no storage
        pass
    return unshared(result, values)


def call_read_only(function: Callable[..., Any], values: list[Any]) -> Any:
    """It gets copies, unless they are large. Then it is stopped before its first write, and given them."""
    given = tensors(values)
    if (
        not torch.compiler.is_dynamo_compiling()
        and all(map(private.is_real, given))
        and sum([t.numel() * t.element_size() for t in given]) >= WATCHED_BYTES
        and function not in _writers
    ):
        with contextlib.suppress(_Write):
            with _Watch(storages(given)):
                result = function(*values)
            return unshared(result, values)
        _writers.add(function)
    result = function(*(map_tensors(torch.clone, value) for value in values))
    is_several = isinstance(result, tuple | list) and not torch.compiler.is_dynamo_compiling()
    return unshared(result, []) if is_several else result

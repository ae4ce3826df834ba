"""A library's functions for NumPy. They are C, and come here only for a value of an uncommon type."""

from __future__ import annotations

import ctypes as c
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy

from ferrule._numpy import values
from ferrule._runtime import abi, nodes
from ferrule._runtime.library import Hosted
from ferrule._runtime.operators import Declared


def _capsule(value: Any, subject: str) -> Any:
    if getattr(value, "is_neg", bool)():  # PyTorch exports such a view as if it were not negated
        raise ValueError(f"{subject} is a negative view; call resolve_neg() on it")
    try:
        try:
            return value.__dlpack__(max_version=(1, 0))
        except TypeError:  # from before that version
            return value.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{subject} cannot be shared through DLPack: {error}") from None


def _array(value: Any, subject: str, refuses_scalars: bool) -> Any:
    """An ndarray with NumPy's own object for its dtype, or a DLPack capsule. Neither is a copy."""
    if isinstance(value, numpy.generic) and not refuses_scalars:
        value = numpy.asarray(value)
    if not isinstance(value, numpy.ndarray):
        if not hasattr(value, "__dlpack__"):
            raise values.mismatch("T", value, subject)
        return _capsule(value, subject)
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{subject} is a masked array, whose mask a kernel would not see; give its filled()")
    if value.dtype not in values.NUMBERS:
        raise TypeError(
            f"{subject} must have a numeric dtype in this machine's byte order, got {value.dtype}"
        )
    return numpy.ndarray.view(value, values.DTYPES[values.NUMBERS[value.dtype]], numpy.ndarray)


def _convert(code: str, value: Any, subject: str, length: int, refuses_scalars: bool) -> Any:
    if code == "T":
        return _array(value, subject, refuses_scalars)
    if code == "G":
        if value is not None and not isinstance(value, numpy.random.Generator | numpy.random.RandomState):
            raise TypeError(f"{subject} must be a numpy.random.Generator or None, got {type(value).__name__}")
        return bytes.ljust((value or numpy.random).bytes(16), 16)
    converted = values.plain(code, value, subject, length)
    return values.NUMBERS[converted] if code == "d" else converted


@functools.cache
def _start() -> c.CDLL:
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    table = importlib.import_module(f"{core}._multiarray_umath")._ARRAY_API
    with abi.context() as ctx:
        ctx.check(
            nodes.hosts().fr_numpy_start(ctx, object.__basicsize__, table, values.DTYPES, _convert),
            ImportError,
        )
    return nodes.hosts()


def _taking_numbers(function: Callable[..., Any], overloads: list[Declared]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for op in overloads:
            own = {name: value for name, value in kwargs.items() if name != "out" or not op.out}
            try:
                given = op.bind(args, own)
            except TypeError:
                continue
            listed = [i for i, param in enumerate(op.arguments) if param.name in op.entry["numbers"]]
            named = dict(zip(op.signature.parameters, values.with_numbers(numpy, listed, given), strict=True))
            return function(**kwargs | named) if listed else function(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def _doc(name: str, overloads: list[Declared]) -> str:
    """With the first lines from which Python takes a compiled function's signature."""
    first, doc = overloads[0], "\n\n".join(op.doc for op in overloads)
    parameters = list(first.signature.parameters.values())
    parameters += (
        [inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)] if first.out else []
    )
    return doc if overloads[1:] else f"{name}{inspect.Signature(parameters)}\n--\n\n{doc}"


def fill(module: dict[str, Any], folder: Path) -> None:
    """Puts a built library's functions in a module's namespace."""

    def make(name: str, overloads: list[Declared]) -> Callable[..., Any]:
        natives = [c.pointer(native) for op in overloads for native in (op.native, op.out) if native]
        table = (c.POINTER(abi.Op) * (len(natives) + 1))(*natives)
        own = ModuleType(name)  # as `self`, a module lets the function be pickled by its name
        vars(own).update(table=table, overloads=c.addressof(table))
        doc = _doc(name, overloads).encode(errors="replace")
        function = _start().fr_numpy_function(name.encode(), doc, own, module["__name__"])
        return (
            _taking_numbers(function, overloads) if any(op.entry["numbers"] for op in overloads) else function
        )

    Hosted(folder).fill(module, make)

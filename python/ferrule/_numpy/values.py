"""Python's and NumPy's values as the plain ones of a schema."""

from __future__ import annotations

import importlib
import importlib.util
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy

from ferrule._runtime import abi

_EXTRA = importlib.import_module("ml_dtypes") if importlib.util.find_spec("ml_dtypes") else None
_KINDS = [
    getattr(numpy, "bool_" if name == "bool" else name, getattr(_EXTRA, name, None)) for name in abi.DTYPES
]
DTYPES: tuple[Any, ...] = tuple(
    kind and numpy.dtype(kind) for kind in _KINDS
)  # by fr_dtype, with None for those it lacks
NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES) if dtype is not None}

_WORDS = {
    "T": "an array",
    "i": "an integer",
    "e": "an integer",
    "f": "a real number",
    "S": "a number",
    "b": "a bool",
    "s": "a str",
    "d": "a dtype that Ferrule knows",
    "D": '"cpu"',
    "[": "a list or a tuple",
}


def mismatch(code: str, value: Any, subject: str) -> TypeError:
    found = repr(value) if code in "dD" else "None" if value is None else type(value).__name__
    return TypeError(f"{subject} must be {_WORDS[code[0]]}, got {found}")


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _dtype(value: Any) -> numpy.dtype[Any] | None:
    try:
        dtype = None if value is None else numpy.dtype(value)
    except (TypeError, ValueError):
        return None
    return dtype if dtype in NUMBERS else None


def _items(code: str, value: Any, length: int) -> tuple[Any, ...] | None:
    if length and code == "[i" and isinstance(value, numbers.Integral):
        return (value,) * length
    if isinstance(value, numpy.ndarray) and value.ndim and "T" not in code:
        return tuple(value.tolist())
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


def plain(code: str, value: Any, subject: str, length: int = 0) -> Any:
    """For any type but a tensor, a generator or an optional. The items of a list stay as they are."""
    given = value
    if code in "iefSb" and is_array(value) and tuple(value.shape) == ():
        value = value.item()
    if code[0] == "[":
        value = _items(code, value, length)
    elif code == "d":
        value = _dtype(value)
    elif code in "sD":
        value = str.__str__(value) if isinstance(value, str) and (code == "s" or value == "cpu") else None
    elif isinstance(value, bool) and code in "bS":
        pass
    elif isinstance(value, numbers.Integral) and code in "ieS":
        value = int(operator.index(value))
    elif isinstance(value, numbers.Real) and code in "fS":
        value = float(value)
    else:
        value = complex(value) if isinstance(value, numbers.Complex) and code == "S" else None
    if value is None:
        raise mismatch(code, given, subject)
    return value


def _is_number(value: Any) -> bool:
    """Python's, or what JAX traces in the place of one."""
    return type(value) in (bool, int, float, complex) or getattr(value, "weak_type", False)


def with_numbers(arrays: Any, listed: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Each number at those places becomes an array, of the dtype that `arrays` promotes all to."""
    given = [values[i] for i in listed if _is_number(values[i]) or is_array(values[i])]
    if not any(map(_is_number, given)):
        return list(values)
    is_foreign = [is_array(value) and not isinstance(value.dtype, numpy.dtype) for value in given]
    dtype = arrays.result_type(
        *(numpy.from_dlpack(v) if f else v for v, f in zip(given, is_foreign, strict=True))
    )
    return [
        arrays.asarray(value, dtype) if i in listed and _is_number(value) else value
        for i, value in enumerate(values)
    ]

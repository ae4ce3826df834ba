"""The addresses of words in CPython's objects that change whenever a fact about them does.

With one, a single load shows that the fact still holds. With 0, C asks Python's own interface."""

from __future__ import annotations

import ctypes
import sys
import types
from typing import Any

_WORD = 8
_TYPE = object.__basicsize__ - _WORD
# Python 3.13 no longer counts changes in `ma_version_tag`, and keeps an object's dict elsewhere.
_COUNTS_CHANGES = sys.version_info < (3, 13)
_VERSION = object.__basicsize__ + _WORD
_MANAGED_DICT_FLAG, _MANAGED_DICT = 1 << 4, -3 * _WORD


def _offsets(example: Any, *names: str) -> dict[str, int]:
    """Of the fields in which alone this object points at those attributes."""
    words = (ctypes.c_uint64 * (type(example).__basicsize__ // _WORD)).from_address(id(example))[:]
    pointers = {name: id(getattr(example, name)) for name in names}
    return {
        name: words.index(pointer) * _WORD for name, pointer in pointers.items() if words.count(pointer) == 1
    }


class _Example:
    def method(self, first: int = 0, *, second: int = 0) -> None:
        pass


_FIELDS = {
    types.FunctionType: _offsets(_Example.method, "__code__", "__defaults__", "__kwdefaults__", "__name__"),
    types.CellType: _offsets(types.CellType(_Example), "cell_contents"),
    type: _offsets(_Example, "__bases__"),
}


def of_dict(table: dict[Any, Any]) -> int:
    return id(table) + _VERSION if _COUNTS_CHANGES else 0


def of_type(value: Any) -> int:
    return id(value) + _TYPE


def of_attribute(value: Any, name: str) -> int:
    kind = type if issubclass(type(value), type) else type(value)
    if name != "__dict__":
        offset = _FIELDS.get(kind, {}).get(name, 0)
    elif kind.__flags__ & _MANAGED_DICT_FLAG:
        offset = _MANAGED_DICT if _COUNTS_CHANGES else 0
    else:
        offset = max(kind.__dictoffset__, 0)
    return id(value) + offset if offset else 0

"""An operator's arguments and results, as its descriptor gives them."""

from __future__ import annotations

import ctypes as c
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule._runtime import abi


@dataclass(frozen=True)
class Param:
    name: str
    code: str
    flags: int
    layout: int
    argument: int
    length: int = 0

    @property
    def written(self) -> bool:
        return bool(self.flags & abi.WRITTEN)

    @property
    def is_out(self) -> bool:
        return bool(self.flags & abi.OUT)

    @property
    def described(self) -> bool:
        return bool(self.flags & abi.DESCRIBED)

    @property
    def holds_tensors(self) -> bool:
        return "T" in self.code

    @property
    def returns_argument(self) -> bool:
        return self.argument >= 0 and not self.flags & abi.VIEW


def params_of(array: Any, count: int) -> list[Param]:
    return [
        Param(p.name.decode(), p.type.decode(), p.flags, p.layout, p.argument, p.length)
        for p in array[:count]
    ]


def item_type(code: str) -> Any:
    """How a list holds items of this type."""
    return (
        abi.Tensor
        if code in ("T", "?T")
        else {"i": c.c_int64, "f": c.c_double, "b": c.c_bool}.get(code, abi.Value)
    )


def decode_scalar(scalar: abi.Scalar) -> complex:
    forms = {
        "bool": bool(scalar.integer),
        "int64": scalar.integer,
        "float64": scalar.real,
        "complex128": complex(scalar.real, scalar.imaginary),
    }
    for name, form in forms.items():
        if abi.DTYPES.index(name) == scalar.dtype:
            return form
    raise RuntimeError("a Scalar's dtype must be FR_BOOL, FR_INT64, FR_FLOAT64 or FR_COMPLEX128")


def decode(code: str, value: abi.Value) -> Any:
    """A dtype or a device as its name, a list as a tuple, and a tensor as its struct."""
    code = code.removeprefix("?")
    if value.absent:
        return None
    if code[0] == "[":
        items = (item_type(code[1:]) * value.list.size).from_address(value.list.data or 0)
        return tuple(decode(code[1:], item) if isinstance(item, abi.Value) else item for item in items)
    plain = getattr(value, code)
    if code in "dD":
        return abi.DTYPES[plain] if code == "d" else abi.DEVICES[plain.type]
    return plain.decode() if code == "s" else decode_scalar(plain) if code == "S" else plain


class Declared:
    """One overload, with its entry in library.json, and the .out overload that was generated from it."""

    def __init__(self, native: abi.Op, entry: dict[str, Any], out: abi.Op | None) -> None:
        self.native, self.entry, self.out = native, entry, out
        self.label: str = native.label.decode()
        self.arguments = params_of(native.arguments, native.argument_count)
        self.results = params_of(native.results, native.result_count)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """With the names that the functions for PyTorch have."""
        kinds, defaults = inspect.Parameter, self.native.defaults
        names = [argument["name"] for argument in self.entry["arguments"]]
        return inspect.Signature(
            [
                kinds(
                    "input" if name == "self" and "input" not in names else name,
                    kinds.KEYWORD_ONLY if param.flags & abi.KEYWORD else kinds.POSITIONAL_OR_KEYWORD,
                    default=decode(param.code, defaults[i].contents)
                    if defaults and defaults[i]
                    else kinds.empty,
                )
                for i, (name, param) in enumerate(zip(names, self.arguments, strict=True))
            ]
        )

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument, in order."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.label}: {error}") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    @property
    def doc(self) -> str:
        tensors = [*self.entry["arguments"], *self.entry["results"]]
        lines = [f"{self.entry['doc'].rstrip()}\n"] if self.entry["doc"] else []
        lines += [
            self.native.schema.decode(),
            *(f"    {t['name']}: {t['pattern']}" for t in tensors if t["pattern"]),
        ]
        return "\n".join([*lines, *(f"    requires {clause['text']}" for clause in self.entry["clauses"])])

"""The integer that traced code gets for a size which may vary."""

from __future__ import annotations

import collections
import copyreg
import ctypes
import gc
import numbers
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._capture import heap
from ferrule._capture.sizes import Size, Sizes
from ferrule._torch import private

# For each library, the names of its functions that take a condition and a message.
eager_checks: dict[str, set[str]] = {"torch": {"_check", "_assert"}}
_PYTHON_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def _size_of(value: Any, sizes: Sizes) -> Size | None:
    if type(value) is TracedInt:
        return value.polynomial if value.sizes is sizes else int(value)
    return int(value) if type(value) in (int, bool) else None


def _binary(
    exact: Callable[[Sizes, Size, Size], Any] | None, plain: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """A method and its reflection. With anything but an integer or a tensor, the size is fixed."""

    def method(self: TracedInt, other: Any, reflected: bool = False) -> Any:
        size = _size_of(other, self.sizes)
        if isinstance(other, torch.Tensor | list):  # a list may repeat itself in place
            return NotImplemented
        if size is None and plain in (operator.eq, operator.ne) and not isinstance(other, numbers.Number):
            return NotImplemented
        if size is None or exact is None:
            other = other if size is None else int(other)
            return plain(other, int(self)) if reflected else plain(int(self), other)
        return traced(
            self.sizes,
            exact(self.sizes, *((size, self.polynomial) if reflected else (self.polynomial, size))),
        )

    return method, lambda self, other: method(self, other, True)


class TracedInt(torch.SymInt):
    """Arithmetic builds sizes, and whatever needs a plain value makes it a condition. It is a SymInt so that
    PyTorch's argument parser lets it through to the tracer."""

    def __init__(self, sizes: Sizes, size: Size) -> None:
        self.sizes, self.polynomial = sizes, size
        sizes.given_out.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that code which asks `isinstance(n, int)` goes the way it would with no tracer."""
        return int

    @property
    def node(self) -> Any:
        return private.constant_node(int(self))

    @property
    def example(self) -> int:
        return self.sizes.example(self.polynomial)

    def __int__(self) -> int:
        return self.sizes.fix(self.polynomial)

    __index__ = __trunc__ = __floor__ = __ceil__ = __int__

    def __round__(self, ndigits: Any = None) -> Any:
        return round(int(self), ndigits)

    def __float__(self) -> float:
        return float(int(self))

    __sym_float__ = __float__

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not self.sizes.equal(self.polynomial, 0)

    def __repr__(self) -> str:
        return str(int(self))

    def __format__(self, form: str) -> str:
        """A library's checks write their messages before they know that they fail. That fixes nothing."""
        caller = sys._getframe(1)
        home = caller.f_globals.get("__name__", "").partition(".")[0]
        is_message = not eager_checks.get(home, set()).isdisjoint(caller.f_code.co_names)
        return format(self.example if is_message else int(self), form)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __deepcopy__(self, memo: Any) -> TracedInt:
        return self

    def __getattr__(self, name: str) -> Any:
        if not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """An array would widen the other operands, as an `int` does not."""
        return getattr(ufunc, method)(*(int(x) if type(x) is TracedInt else x for x in operands), **options)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if isinstance(exponent, torch.Tensor):
            return NotImplemented
        return pow(int(self), *(int(n) if type(n) is TracedInt else n for n in (exponent, modulus)))

    def bit_length(self) -> Any:
        return int(self).bit_length()

    def __neg__(self) -> Any:
        return traced(self.sizes, -self.polynomial)

    def __invert__(self) -> Any:
        return -self - 1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    __add__, __radd__ = _binary(lambda _, a, b: a + b, operator.add)
    __sub__, __rsub__ = _binary(lambda _, a, b: a - b, operator.sub)
    __mul__, __rmul__ = _binary(lambda _, a, b: a * b, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(lambda s, a, b: s.apply("floordiv", a, b), operator.floordiv)
    __mod__, __rmod__ = _binary(lambda s, a, b: a - b * s.apply("floordiv", a, b), operator.mod)
    __truediv__, __rtruediv__ = _binary(None, operator.truediv)
    __rpow__ = _binary(None, operator.pow)[1]
    __and__, __rand__ = _binary(None, operator.and_)
    __or__, __ror__ = _binary(None, operator.or_)
    __xor__, __rxor__ = _binary(None, operator.xor)
    __lshift__, __rlshift__ = _binary(None, operator.lshift)
    __rshift__, __rrshift__ = _binary(None, operator.rshift)
    __divmod__, __rdivmod__ = _binary(None, divmod)
    __sym_min__ = _binary(lambda s, a, b: s.apply("min", a, b), min)[0]
    __sym_max__ = _binary(lambda s, a, b: s.apply("max", a, b), max)[0]
    __eq__ = _binary(Sizes.equal, operator.eq)[0]
    __ne__ = _binary(lambda s, a, b: not s.equal(a, b), operator.ne)[0]
    __ge__, __le__ = _binary(Sizes.at_least, operator.ge)
    __lt__, __gt__ = _binary(lambda s, a, b: not s.at_least(a, b), operator.lt)


def traced(sizes: Sizes, size: Size) -> Any:
    size = sizes.simplify(size)
    return sizes.fix(size) if isinstance(size, int) or sizes.is_fixed else TracedInt(sizes, size)


def make_plain(sizes: Sizes, frames: Sequence[types.FrameType] = ()) -> None:
    """Puts a plain integer wherever the traced code has kept one of these, also in these frames."""
    if any(reference() is not None for reference in sizes.given_out):
        gc.collect(1)
        variables = [dict(frame.f_locals) for frame in frames]
        before = [[*map(id, table.values())] for table in variables]
        _replace([(kept, int(kept)) for reference in sizes.given_out if (kept := reference()) is not None])
        for frame, table, ids in zip(frames, variables, before, strict=True):
            live = frame.f_locals
            live.update({name: v for (name, v), old in zip(table.items(), ids, strict=True) if id(v) != old})
            if type(live) is dict:  # before Python 3.13, a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    sizes.given_out[:] = [reference for reference in sizes.given_out if frames and reference() is not None]


def _replace(pairs: list[tuple[Any, Any]]) -> None:
    """Everywhere. A tuple is replaced in its turn."""
    new, own = {id(old): value for old, value in pairs}, {id(pair) for pair in pairs}
    olds = tuple(old for old, _ in pairs)
    tuples = []
    for holder in heap.holders(olds) if olds else ():
        if id(holder) in own:
            continue
        if isinstance(holder, tuple):
            tuples.append(
                (
                    holder,
                    getattr(type(holder), "_make", type(holder))(
                        [new.get(id(item), item) for item in holder]
                    ),
                )
            )
        elif isinstance(holder, list):
            holder[:] = [new.get(id(item), item) for item in holder]
        elif isinstance(holder, set | collections.deque):
            items = [new.get(id(item), item) for item in holder]
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(items)
        elif isinstance(holder, types.CellType):
            holder.cell_contents = new[id(holder.cell_contents)]
        elif isinstance(
            table := holder if isinstance(holder, dict) else getattr(holder, "__dict__", None), dict
        ):
            entries = [(new.get(id(key), key), new.get(id(value), value)) for key, value in table.items()]
            if any(id(key) in new for key in table):
                table.clear()
            table.update(entries)
        if type(holder).__flags__ & _PYTHON_CLASS and not isinstance(holder, type):
            for name in copyreg._slotnames(type(holder)):  # type: ignore[attr-defined]
                if id(kept := getattr(holder, name, None)) in new:
                    object.__setattr__(holder, name, new[id(kept)])
    if tuples:
        _replace(tuples)

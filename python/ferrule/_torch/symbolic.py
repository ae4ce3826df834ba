"""The contract language's operations, for sizes that may be symbolic. None of them guards on a size."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._torch import private
from ferrule._torch.signature import tensors

_Thunk = Callable[[], Any]
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "cdiv": lambda a, b: (a + b - 1) // b if isinstance(b, int) and b > 0 else -(-a // b),
    "min": torch.sym_min, "max": torch.sym_max,
    "==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip

length = len
counting = range
prod, total = math.prod, sum
negate: Callable[[Any], Any] = torch.sym_not


class Absent(Exception):
    """An expression needed an optional that was not given."""


def needs(value: Any) -> Any:
    if value is None:
        raise Absent
    return value


def given(value: Any, zero: Any) -> Any:
    return zero if value is None else value


def maybe(expression: _Thunk) -> Any:
    """The contract's C has passed, so whatever fails here needed an absent optional too."""
    try:
        return expression()
    except (Absent, ArithmeticError, IndexError, ValueError, TypeError):
        return None


def assume(condition: _Thunk) -> None:
    private.assume(given(maybe(condition), True))


def shape(tensor: torch.Tensor | None) -> tuple[Any, ...]:
    return () if tensor is None else tuple(tensor.shape)


def dtype(*arguments: Any) -> Any:
    return next((tensor.dtype for tensor in tensors(arguments)), None)


def run(tensor: torch.Tensor, start: int, count: int) -> tuple[Any, ...]:
    return tuple(tensor.shape[start : start + count])


def each(name: str, a: Any, b: Any) -> Any:
    if not isinstance(a, Sequence) and not isinstance(b, Sequence):
        return _OPERATORS[name](a, b)
    count = len(a if isinstance(a, Sequence) else b)
    pairs = zip(*(side if isinstance(side, Sequence) else [side] * count for side in (a, b)), strict=True)
    return tuple(_OPERATORS[name](x, y) for x, y in pairs)


def both(a: Any, b: _Thunk) -> Any:
    return (a and b()) if isinstance(a, bool) else a & b()


def either(a: Any, b: _Thunk) -> Any:
    return (a or b()) if isinstance(a, bool) else a | b()


def every(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Sequence) and isinstance(b, Sequence) and len(a) != len(b):
        return False
    return functools.reduce(operator.and_, each(name, a, b), True)


def among(value: Any, items: Sequence[Any]) -> Any:
    return functools.reduce(operator.or_, each("==", value, items), False)


def _select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    if isinstance(a, Sequence) and len(a) == len(b):
        return tuple(_select(condition, x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, bool | torch.SymBool):
        return (condition & a) | (negate(condition) & b)
    if not isinstance(a, int | torch.SymInt):
        return a if condition else b  # a dtype or a rank is never symbolic, so this one guards
    # sym_ite wants both sides of one type.
    zero = torch.sym_ite(condition, 0, 1) * 0
    return (
        torch.sym_ite(condition, a + zero, b + zero)
        if type(a) is not type(b)
        else torch.sym_ite(condition, a, b)
    )


def choose(condition: Any, a: _Thunk, b: _Thunk) -> Any:
    if not isinstance(condition, bool):
        try:
            return _select(condition, a(), b())
        except (ArithmeticError, IndexError, Absent):
            pass  # one side cannot be evaluated, so the graph has to commit to the other
    return a() if condition else b()


def item(items: Sequence[Any], index: Any) -> Any:
    return items[index]


def least(items: Sequence[Any]) -> Any:
    return functools.reduce(torch.sym_min, items)


def most(items: Sequence[Any]) -> Any:
    return functools.reduce(torch.sym_max, items)


def is_pow2(value: Any) -> Any:
    return among(value, [1 << bit for bit in range(63)])


def _broadcast_size(a: Any, b: Any) -> Any:
    if isinstance(a, int) or isinstance(b, int):
        fixed, other = (a, b) if isinstance(a, int) else (b, a)
        return other if fixed == 1 else fixed
    return a if str(a) == str(b) else _select(a == 1, b, a)


def broadcast(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    rank = max(len(a), len(b))
    a, b = ([1] * (rank - len(side)) + list(side) for side in (a, b))
    return tuple(map(_broadcast_size, a, b))


def promote(*arguments: torch.Tensor | None) -> torch.dtype:
    """A 0-dim tensor counts only if it is of a higher category than all that have dimensions."""
    groups = []
    for rank in (1, 0):
        dtypes = [t.dtype for t in tensors(arguments) if min(t.ndim, 1) == rank]
        if dtypes:
            groups.append(
                torch.empty([1] * rank, dtype=functools.reduce(torch.promote_types, dtypes), device="meta")
            )
    return torch.result_type(groups[0], groups[-1])


def _dense_strides(sizes: Sequence[Any], channels_last: bool) -> list[Any]:
    order = list(range(len(sizes)))
    if channels_last and 3 <= len(sizes) <= 5:
        order.append(order.pop(0 if len(sizes) == 3 else 1))
    strides, step = list(sizes), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * torch.sym_max(sizes[dim], 1)
    return strides


def like(tensor: torch.Tensor | None) -> bool:
    """Whether a result is channels-last: the runtime's rule, on the example's sizes and strides."""
    if tensor is None:
        return False
    sizes, strides = ([private.hint(n) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    if None in sizes or None in strides or 0 in sizes:
        return False
    contiguous, channels_last = (
        all(n == 1 or a == b for n, a, b in zip(sizes, strides, _dense_strides(sizes, last), strict=True))
        for last in (False, True)
    )
    return channels_last and not contiguous


def empty(
    device: torch.device,
    dtype: torch.dtype,
    sizes: Sequence[Any],
    channels_last: bool = False,
    strides: Sequence[Any] | None = None,
) -> torch.Tensor:
    if strides is None and not channels_last:
        return torch.empty(sizes, dtype=dtype, device=device)
    return torch.empty_strided(
        sizes, _dense_strides(sizes, True) if strides is None else strides, dtype=dtype, device=device
    )


def unbacked() -> Any:
    ctx = torch.library.get_ctx()
    if ctx is None:
        raise RuntimeError("a result's size depends on the data, so it has none on the meta device")
    return ctx.new_dynamic_size()


def lazy_size() -> _Thunk:
    """In `M if n is None else n`, a call that gives n has no size that depends on data."""
    return functools.cache(unbacked)

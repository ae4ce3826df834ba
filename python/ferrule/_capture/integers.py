"""Arithmetic on integers and booleans, as steps. It is exact, where a formula would round to float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ferrule._capture.nodes import FLOATS, INTEGERS, Call, Node, OnlyDims, require
from ferrule._capture.sizes import Dims, Polynomial, Size, Sizes, product

_WHOLE = (*INTEGERS, torch.bool)
_COMBINED = {"add", "sub", "mul", "minimum", "maximum", "gt", "ge", "eq", "bitwise_and", "bitwise_or"}
_COMBINED |= {"bitwise_xor", "floor_divide", "trunc_divide", "remainder", "fmod"}


class Builder(Protocol):
    """What this needs of a graph."""

    sizes: Sizes

    def broadcast(self, *shapes: Dims) -> Dims: ...
    def expand(self, x: Node, dims: Dims) -> Node: ...
    def fresh(self, x: Node) -> Node: ...
    def light(self, name: str, dims: Dims, dtype: Any, /, *args: Any) -> Node: ...
    def reshape(self, x: Node, wanted: Sequence[Size]) -> Node: ...
    def scalar(self, value: Size, dtype: torch.dtype = ...) -> Node: ...


def _is_float(operand: Any) -> bool:
    return operand.dtype.is_floating_point if type(operand) is Node else type(operand) is float


def is_integral(name: str, operands: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether a formula would not do. PyTorch compares an integer with a float as floats."""
    if dtype != torch.bool:
        return dtype in INTEGERS
    has_integers = any(x.dtype in INTEGERS if type(x) is Node else type(x) is Polynomial for x in operands)
    return has_integers and name != "where" and not any(map(_is_float, operands))


def arange(g: Builder, count: Size, start: Size = 0, step: int = 1) -> Node:
    return g.light("arange", (count,), torch.int64, count, start, step)


def convert(g: Builder, x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else g.light("convert", x.dims, dtype, x, dtype)


def combine(g: Builder, function: str, a: Node, b: Node, dtype: torch.dtype = torch.int64) -> Node:
    dims = g.broadcast(a.dims, b.dims)
    return g.light("combine_integers", dims, dtype, g.expand(a, dims), g.expand(b, dims), function, dtype)


def reduce(g: Builder, function: str, rows: Node, dtype: torch.dtype) -> Node:
    require(
        rows.dtype in _WHOLE and (function in ("sum", "any", "all") or g.sizes.at_least(rows.dims[-1], 1))
    )
    return g.light("reduce_integers", (*rows.dims[:-1], 1), dtype, rows, function, dtype)


def _as_node(g: Builder, value: Any, dtype: torch.dtype) -> Node:
    """PyTorch wraps, or refuses, a number that does not fit."""
    if type(value) is Node:
        return convert(g, value, dtype)
    require(type(value) is not float or math.isfinite(value))
    value = value if type(value) is Polynomial else int(value)
    limits = torch.iinfo(dtype)
    if type(value) is int or dtype != torch.int64:
        require(g.sizes.at_least(value, limits.min) and g.sizes.at_least(limits.max, value))
    return g.scalar(value, dtype)


def _promoted(g: Builder, operands: Sequence[Any]) -> list[Node]:
    """A number, or a tensor with no dimensions, takes the dtype of an operand that has some."""
    nodes = [x for x in operands if type(x) is Node and x.dtype != torch.bool]
    dtypes = [x.dtype for x in nodes if x.dims] or [x.dtype for x in nodes] or [torch.int64]
    common = functools.reduce(torch.promote_types, dtypes)
    return [
        x if type(x) is Node and torch.promote_types(x.dtype, common) == common else _as_node(g, x, common)
        for x in operands
    ]


def formula(g: Builder, name: str, operands: Sequence[Any], dtype: torch.dtype, dims: Dims | None) -> Node:
    dims = g.broadcast(*(x.dims for x in operands if type(x) is Node)) if dims is None else dims
    if name in ("cast", "floor") and (name == "cast" or not _is_float(operands[0])):
        return g.fresh(g.expand(_as_node(g, operands[0], dtype), dims))
    if name == "where":
        test, *choices = operands
        parts = [convert(g, test, torch.bool), *(_as_node(g, x, dtype) for x in choices)]
        return g.light("choose", dims, dtype, *(g.expand(x, dims) for x in parts))
    if not all(
        x.dtype in _WHOLE if type(x) is Node else type(x) in (int, bool, Polynomial) for x in operands
    ):
        raise OnlyDims(dims)
    x, *rest = _promoted(g, operands)
    if name in ("neg", "abs"):
        negated = combine(g, "sub", g.scalar(0), x, dtype)
        if name == "abs" and dtype == torch.uint8:
            return g.fresh(x)
        return negated if name == "neg" else combine(g, "maximum", x, negated, dtype)
    if name == "relu":
        return combine(g, "maximum", x, g.scalar(0), dtype)
    if name not in _COMBINED:
        raise OnlyDims(dims)
    return combine(g, name, x, rest[0], dtype)


def value_seen(g: Builder, name: str, call: Call) -> Sequence[Node]:
    """The node, with no dimensions, whose value the call gives to Python. Empty if only PyTorch knows it."""
    nodes = [x for x in call.args if type(x) is Node]
    if name == "__contains__" and nodes[0].dtype == torch.int64 and type(call.args[-1]) is int:
        flags = combine(g, "eq", nodes[0], g.scalar(call.args[-1]), torch.bool)
        return (g.reshape(reduce(g, "any", g.reshape(flags, (product(flags.dims),)), torch.bool), ()),)
    if call.kwargs or len(nodes) != len(call.args):
        return ()
    x, *others = nodes
    if (
        name == "equal"
        and x.dtype in _WHOLE
        and x.dtype == others[0].dtype
        and len(x.dims) == len(others[0].dims)
    ):
        if not all(map(g.sizes.equal, x.dims, others[0].dims)):
            return ()
        flags = g.reshape(combine(g, "eq", x, others[0], torch.bool), (product(x.dims),))
        return (g.reshape(reduce(g, "all", flags, torch.bool), ()),)
    is_truth = name in ("__bool__", "is_nonzero") and x.dtype in (*_WHOLE, *FLOATS)
    if not (is_truth or (name in ("item", "__int__", "__index__") and x.dtype in _WHOLE)):
        return ()
    for size in x.dims:
        g.sizes.fix(size)
    return (convert(g, g.reshape(x, ()), torch.bool if is_truth else torch.int64),)

"""Rules for the functions along dimensions. Each is made a function of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture import integers
from ferrule._capture.formula_rules import Terms, formula_rule
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, INTEGERS, Node, OnlyDims, require
from ferrule._capture.rules import rule
from ferrule._capture.sizes import product
from ferrule._capture.step_rules import topk
from ferrule._capture.view_rules import cast, listed
from ferrule._torch import private
from ferrule._torch.registry import builtin


def _over_rows(g: Graph, x: Node, dim: Any, function: Callable[[Node], Node], keepdim: bool = True) -> Node:
    """With several dimensions, or None for all, the function must give one value for each row."""
    dims = [*range(len(x.dims))] if dim is None else sorted(g.axis(x, d) for d in listed((dim,)))
    require(dims or dim is None)
    if len(dims) == 1:
        result = g.swap(function(g.swap(x, dims[0], -1)), dims[0], -1)
        if keepdim:
            return result
    else:
        kept = [d for d in range(len(x.dims)) if d not in dims]
        width = product(x.dims[d] for d in dims)
        result = function(g.reshape(g.permute(x, kept + dims), (*(x.dims[d] for d in kept), width)))
    return g.reshape(
        result, [1 if d in dims else n for d, n in enumerate(x.dims) if keepdim or d not in dims]
    )


def _along(g: Graph, x: Node, dim: Any, function: Callable[[Node], Node], keepdim: bool = True) -> Node:
    """For a formula, which takes floats and no empty row."""

    def checked(rows: Node) -> Node:
        require(g.sizes.at_least(rows.dims[-1], 1))
        return function(rows)

    require(x.dtype in FLOATS)
    return _over_rows(g, x, dim, checked, keepdim)


def _reduce(
    name: str,
    f: Terms,
    input: Node,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Any = None,
    keepdims: bool = False,
) -> Node:
    g, dim, keepdim = f.g, axis if dim is None else dim, keepdim or keepdims
    if name in ("any", "all") and input.dtype in FLOATS:
        input = cast(g, torch.bool, input)
    elif input.dtype not in FLOATS and f.dtype == torch.float32:
        input = cast(g, f.dtype, input) if input.dtype != torch.float64 else input
    if input.dtype in (*INTEGERS, torch.bool):
        require(f.dtype in (*INTEGERS, torch.bool) and (dtype is None or f.dtype != torch.bool))
        return _over_rows(g, input, dim, lambda rows: integers.reduce(g, name, rows, f.dtype), keepdim)
    require(dtype in (None, input.dtype, torch.float32))
    if name == "amin":
        return _along(g, input, dim, lambda rows: f.last("neg", f.amax(f.neg(rows))), keepdim)
    return _along(g, input, dim, functools.partial(f.last, name), keepdim)


for _name in ("sum", "mean", "amax", "amin", "any", "all"):
    formula_rule(_name)(functools.partial(_reduce, _name))


formula_rule(private.ALL_TRUE, torch, torch.Tensor)(functools.partial(_reduce, "all"))


def _place_of(name: str, g: Graph, dtype: Any, input: Node, dim: Any = None, keepdim: bool = False) -> Node:
    """Of the first largest element, or the first least."""

    def first(rows: Node) -> Node:
        if rows.dtype not in FLOATS:
            return integers.reduce(g, f"arg{name}", rows, torch.int64)
        return topk(g, dtype, rows if name == "max" else g.formula("neg", [rows], rows.dtype), 1)[1]

    require(dim is None or type(dim) is int)
    return _over_rows(g, input, dim, first, keepdim)


def _extreme(
    name: str, g: Graph, dtype: Any, input: Node, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Node | list[Node]:
    if other or type(dim) is Node:
        return Terms(g, dtype).last(f"{name}imum", input, other or dim)
    if dim is None:
        return _reduce(f"a{name}", Terms(g, dtype), input)
    places = _place_of(name, g, dtype, input, dim, keepdim)
    return [_reduce(f"a{name}", Terms(g, dtype), input, dim, keepdim), places]


for _name in ("max", "min"):
    rule(_name)(functools.partial(_extreme, _name))
    rule(f"arg{_name}")(functools.partial(_place_of, _name))


@rule("cumsum")
def _cumsum(g: Graph, result_dtype: Any, /, input: Node, dim: int, dtype: Any = None) -> Node:
    if result_dtype not in (*FLOATS, *INTEGERS) or not input.dims:
        raise OnlyDims(input.dims)
    wide = result_dtype if result_dtype in FLOATS else torch.int64
    x = cast(g, wide, cast(g, result_dtype, input))
    sums = _over_rows(g, x, dim, lambda rows: g.light("cumulative_sum", rows.dims, wide, rows))
    return cast(g, result_dtype, sums)


@rule("cummax")
def _cummax(g: Graph, dtype: Any, input: Node, dim: int) -> list[Node]:
    require(input.dtype == torch.int64)
    rows = g.swap(input, dim, -1)
    results = g.step(builtin("cumulative_max"), [rows], [(rows.dims, torch.int64)] * 2)[1]
    return [g.swap(result, dim, -1) for result in results]


@rule("searchsorted", (torch,))
def _searchsorted(
    g: Graph, dtype: Any, sorted_sequence: Node, input: Node, *, out_int32: bool = False, right: bool = False
) -> Node:
    require(sorted_sequence.dtype in INTEGERS and input.dtype in INTEGERS)
    rows, values = (cast(g, torch.int64, x) for x in (sorted_sequence, input))
    values = values if len(rows.dims) > 1 else g.reshape(values, (product(values.dims),))
    require(all(map(g.sizes.equal, rows.dims[:-1], values.dims[:-1])))
    places = g.light("search_sorted", values.dims, torch.int64, rows, values, right)
    return cast(g, dtype, g.reshape(places, input.dims))


def _variance(
    is_root: bool,
    f: Terms,
    x: Node,
    dim: Any,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Node:
    def variance(rows: Node) -> Node:
        count, centred = f.g.sizes.fix(rows.dims[-1]), f.centre(rows)
        require(count > correction)  # or PyTorch warns
        if not is_root:
            return f.last("mul", f.mean_square(centred), count / (count - correction))
        unit = f.maximum(f.amax(f.abs(centred)), 1e-37)  # since the variance itself may be out of range
        return f.last(
            "mul", unit, f.sqrt(f.mul(f.mean_square(f.div(centred, unit)), count / (count - correction)))
        )

    correction = unbiased if correction is None else correction
    require(type(dim) is not bool and type(correction) in (bool, int, float) and correction >= 0)
    return _along(f.g, x, dim, variance, keepdim)


formula_rule("var")(functools.partial(_variance, False))
formula_rule("std")(functools.partial(_variance, True))


@formula_rule("norm", torch, torch.Tensor)
def _norm(
    f: Terms, input: Node, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    require(p in (1, 2, "fro") and dtype in (None, input.dtype))
    if p == 1:
        return _along(f.g, input, dim, lambda rows: f.last("sum", f.abs(rows)), keepdim)
    return _along(f.g, input, dim, lambda rows: f.last("sqrt", f.sum(f.mul(rows, rows))), keepdim)


@formula_rule("vector_norm", torch.linalg)
def _vector_norm(
    f: Terms, x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    return _norm(f, x, ord, dim, keepdim, dtype)


@formula_rule(private.WEIGHT_NORM, torch)
def _weight_norm(f: Terms, v: Node, g: Node, dim: int = 0) -> Node:
    """A weight as `g` times the direction of `v`. A `dim` of -1 stands for none."""
    others = [d for d in range(len(v.dims)) if d != dim]
    require(dim >= -1 and others)
    return f.last("mul", v, f.div(g, _norm(Terms(f.g, torch.float32), v, 2, others, True)))


@formula_rule("logsumexp")
def _logsumexp(f: Terms, input: Node, dim: Any, keepdim: bool = False) -> Node:
    def of_rows(rows: Node) -> Node:
        shift = f.where(f.eq(f.abs(largest := f.amax(rows)), torch.inf), 0, largest)
        return f.last("add", f.log(f.sum(f.exp(f.sub(rows, shift)))), shift)

    return _along(f.g, input, dim, of_rows, keepdim)


@formula_rule("normalize", functional)
def _normalize(f: Terms, input: Node, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Node:
    return f.last("div", input, f.maximum(_norm(Terms(f.g, torch.float32), input, p, dim, True), eps))


@formula_rule("softmax")
def _softmax(f: Terms, input: Node, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Node:
    def softmax(rows: Node) -> Node:
        powers = f.exp(f.sub(rows, f.amax(rows)))
        return f.last("div", powers, f.sum(powers))

    require(dtype in (None, input.dtype, torch.float32) and dim is not None)
    return _along(f.g, input, dim, softmax)


@formula_rule("log_softmax")
def _log_softmax(f: Terms, input: Node, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Node:
    def log_softmax(rows: Node) -> Node:
        shifted = f.sub(rows, f.amax(rows))
        return f.last("sub", shifted, f.log(f.sum(f.exp(shifted))))

    require(dtype in (None, input.dtype, torch.float32) and dim is not None)
    return _along(f.g, input, dim, log_softmax)

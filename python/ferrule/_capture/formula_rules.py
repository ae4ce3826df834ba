"""Rules for the functions of each element and of each row. They all become formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture.graph import FLOATS, Graph, Node, OnlyDims, Unsupported, require
from ferrule._capture.rules import rule
from ferrule._capture.sizes import Dims, product
from ferrule._capture.view_rules import listed


def _common_dtype(nodes: Sequence[Node]) -> torch.dtype:
    """That in which PyTorch combines them. A tensor with no dimensions yields to those that have some."""
    floats = [x for x in nodes if x.dtype.is_floating_point]
    dtypes = [x.dtype for x in floats if x.dims] or [x.dtype for x in floats] or [torch.float32]
    return functools.reduce(torch.promote_types, dtypes)


def _promoted(g: Graph, name: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Beside 16-bit floats, PyTorch first rounds integer tensors to their dtype, and all that it compares."""
    nodes = [x for x in operands if type(x) is Node]
    dtype, compares = _common_dtype(nodes), name in ("gt", "ge", "eq")
    if dtype == torch.float64:  # as in `x -= y` for a float32 x
        raise OnlyDims(g.broadcast(*(x.dims for x in nodes)))

    def promoted(x: Any) -> Any:
        if type(x) is not Node:
            return _rounded(x, dtype) if compares and type(x) in (int, float) else x
        is_exact = x.dtype in (dtype, torch.bool) or (x.dtype.is_floating_point and not compares)
        return x if is_exact else g.formula("cast", [x], dtype)

    return [*map(promoted, operands)] if dtype in FLOATS[1:] else operands


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()


class _Terms:
    """`f.mul(a, b)` is a float32 term of a formula, and `f.last("mul", a, b)` is the call's result."""

    def __init__(self, g: Graph, dtype: torch.dtype) -> None:
        self.g, self.dtype = g, dtype

    def last(self, name: str, *operands: Any) -> Node:
        return self.g.formula(name, _promoted(self.g, name, operands), self.dtype)

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return functools.partial(
            _Terms(self.g, torch.float32 if self.dtype in FLOATS else self.dtype).last, name
        )


def _formula(names: str, *homes: Any) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """The function gets terms and then the arguments. In-place forms get the same rule."""

    def register(function: Callable[..., Node]) -> Callable[..., Node]:
        def apply(
            g: Graph,
            dtype: torch.dtype,
            /,
            *args: Any,
            inplace: bool = False,
            out: None = None,
            **kwargs: Any,
        ) -> Node:
            require(out is None)
            return function(_Terms(g, dtype), *args, **kwargs)

        in_place = [f"__i{name[2:]}" if name.startswith("__") else f"{name}_" for name in names.split()]
        rule(" ".join([names, *in_place]), *[homes] * bool(homes))(apply)
        return function

    return register


def _plain(name: str, order: int, f: _Terms, *operands: Any) -> Node:
    require(name != "minimum" or [*map(type, operands)] == [Node, Node])  # `min` has other forms
    return f.last(name, *operands[::order])


for _name in [
    "neg",
    "abs",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "erf",
    "floor",
    "sigmoid",
    "relu",
    "silu",
]:
    _formula(f"{_name} __{_name}__")(lambda f, input, name=_name: f.last(name, input))
for _names, _name, _order in [
    ("mul multiply __mul__ __rmul__", "mul", 1),
    ("__rsub__ rsub", "sub", -1),
    ("__rdiv__ __rtruediv__", "div", -1),
    ("__rpow__", "pow", -1),
    ("maximum", "maximum", 1),
    ("minimum min", "minimum", 1),
    ("gt __gt__", "gt", 1),
    ("ge __ge__", "ge", 1),
    ("lt __lt__", "gt", -1),
    ("le __le__", "ge", -1),
    ("eq __eq__", "eq", 1),
]:
    _formula(_names)(functools.partial(_plain, _name, _order))


@_formula("add __add__ __radd__")
def _add(f: _Terms, input: Any, other: Any, *, alpha: Any = 1) -> Node:
    if f.dtype == torch.bool:
        return f.last("maximum", input, other) if alpha == 1 else _elsewhere(f, input, other)
    return f.last("add", input, other if alpha == 1 else f.mul(other, alpha))


@_formula("sub subtract __sub__")
def _sub(f: _Terms, input: Any, other: Any, *, alpha: Any = 1) -> Node:
    return f.last("sub", input, other if alpha == 1 else f.mul(other, alpha))


@_formula("div divide true_divide __truediv__ __div__")
def _div(f: _Terms, input: Any, other: Any, *, rounding_mode: Any = None) -> Node:
    return _elsewhere(f, input, other) if rounding_mode else f.last("div", input, other)


@_formula("remainder fmod floor_divide __mod__ __floordiv__ __xor__ round ceil sign isnan isinf isfinite")
def _elsewhere(f: _Terms, *operands: Any) -> Node:
    raise OnlyDims(f.g.broadcast(*(x.dims for x in operands if type(x) is Node)))


@_formula("ne __ne__")
def _ne(f: _Terms, a: Any, b: Any) -> Node:
    return f.last("eq", f.eq(a, b), 0)


def _logic(name: str, f: _Terms, *operands: Any) -> Node:
    if not all(type(x) is bool or getattr(x, "dtype", None) == torch.bool for x in operands):
        return _elsewhere(f, *operands)
    return f.last(name, *operands, *[0] * (name == "eq"))


_formula("__and__ bitwise_and logical_and")(functools.partial(_logic, "minimum"))
_formula("__or__ bitwise_or logical_or")(functools.partial(_logic, "maximum"))
_formula("__invert__ bitwise_not logical_not")(functools.partial(_logic, "eq"))


@_formula("pow __pow__")
def _pow(f: _Terms, input: Any, exponent: Any) -> Node:
    if type(exponent) is not Node and exponent in (2, 3):
        return f.last("mul", input if exponent == 2 else f.mul(input, input), input)
    if type(exponent) is not Node and exponent in (0.5, -0.5):
        return f.last("sqrt" if exponent > 0 else "rsqrt", input)
    return f.last("pow", input, exponent)


_formula("square")(lambda f, x: f.last("mul", x, x))
_formula("reciprocal")(lambda f, x: f.last("div", 1, x))
_formula("clamp_min")(lambda f, x, min: f.last("maximum", x, min))
_formula("clamp_max")(lambda f, x, max: f.last("minimum", x, max))
_formula("addcmul")(lambda f, x, a, b, *, value=1: f.last("add", x, f.mul(f.mul(a, value), b)))
_formula("where", torch)(lambda f, test, a, b: f.last("where", test, a, b))
_formula("where", torch.Tensor)(lambda f, a, test, b: f.last("where", test, a, b))
_formula("masked_fill")(lambda f, input, mask, value: f.last("where", mask, value, input))
_formula("gelu")(lambda f, x, approximate="none": f.last("gelu" if approximate == "none" else "gelu_tanh", x))
_formula("leaky_relu")(
    lambda f, x, negative_slope=0.01: f.last("where", f.gt(x, 0), x, f.mul(x, negative_slope))
)
_formula("elu")(lambda f, x, alpha=1.0: f.last("where", f.gt(x, 0), x, f.mul(f.expm1(x), alpha)))
_formula("logsigmoid")(lambda f, x: f.last("sub", f.minimum(x, 0), f.log1p(f.exp(f.neg(f.abs(x))))))
_formula("mish")(lambda f, x: f.last("mul", x, f.tanh(f.log1p(f.exp(x)))))


@_formula("clamp clip")
def _clamp(f: _Terms, input: Node, min: Any = None, max: Any = None) -> Node:
    if max is None:
        return f.last("maximum", input, min)
    return f.last("minimum", input if min is None else f.maximum(input, min), max)


@_formula("softplus")
def _softplus(f: _Terms, x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = f.mul(x, beta)
    return f.last("where", f.gt(scaled, threshold), x, f.div(f.log1p(f.exp(scaled)), beta))


@rule("to type type_as float half bfloat16 double bool long int cpu")
def _cast(g: Graph, dtype: torch.dtype, x: Node, /, *args: Any, **options: Any) -> Node:
    if x.dtype == dtype:
        return x
    return (
        g.formula("eq", [g.formula("eq", [x, 0], dtype), 0], dtype)
        if dtype == torch.bool
        else g.formula("cast", [x], dtype)
    )


def _filled(g: Graph, dtype: torch.dtype, dims: Dims, value: Any) -> Node:
    require(all(g.sizes.at_least(size, 0) for size in dims))
    return g.formula(
        "cast", [bool(value) if dtype == torch.bool and type(value) in (int, float) else value], dtype, dims
    )


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    rule(_name)(
        lambda g, dtype, /, *sizes, size=None, _value=_value, **_: _filled(
            g, dtype, listed(sizes or (size,)), _value
        )
    )
    rule(f"new_{_name}")(
        lambda g, dtype, x, /, *sizes, size=None, _value=_value, **_: _filled(
            g, dtype, listed(sizes or (size,)), _value
        )
    )
    rule(f"{_name}_like")(lambda g, dtype, x, /, _value=_value, **_: _filled(g, dtype, x.dims, _value))
rule("full")(lambda g, dtype, /, size, fill_value, **_: _filled(g, dtype, listed((size,)), fill_value))
rule("new_full")(lambda g, dtype, x, /, size, fill_value, **_: _filled(g, dtype, listed((size,)), fill_value))
rule("full_like")(lambda g, dtype, x, /, fill_value, **_: _filled(g, dtype, x.dims, fill_value))


def _along(g: Graph, x: Node, dim: Any, function: Callable[[Node], Node], keepdim: bool = True) -> Node:
    """Applies a function of rows along one dimension, or several that end x."""
    if x.dtype not in FLOATS or dim is None:
        raise Unsupported
    dims = sorted(g.axis(x, d) for d in listed((dim,)))
    first = dims[0]
    require(len(dims) == 1 or dims == list(range(first, len(x.dims))))
    rows = g.reshape(x, (*x.dims[:first], product(x.dims[first:]))) if len(dims) > 1 else g.swap(x, first, -1)
    require(g.sizes.at_least(rows.dims[-1], 1))
    result = function(rows)
    result = g.swap(result, first, -1)
    if keepdim and len(dims) == 1:
        return result
    reduced = [1 if d in dims else size for d, size in enumerate(x.dims) if keepdim or d not in dims]
    return g.reshape(result, reduced)


def _reduce(
    name: str,
    f: _Terms,
    input: Node,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Any = None,
    keepdims: bool = False,
) -> Node:
    require(dtype in (None, input.dtype, torch.float32))
    return _along(
        f.g, input, axis if dim is None else dim, functools.partial(f.last, name), keepdim or keepdims
    )


for _name in ("sum", "mean", "amax"):
    _formula(_name)(functools.partial(_reduce, _name))


@_formula("var")
def _var(
    f: _Terms, x: Node, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Node:
    def variance(rows: Node) -> Node:
        count = f.g.sizes.fix(rows.dims[-1])
        require(count > correction)  # or PyTorch warns
        return f.last("mul", f.mean_square(f.centre(rows)), count / (count - correction))

    correction = unbiased if correction is None else correction
    require(type(dim) is not bool and type(correction) in (bool, int, float) and correction >= 0)
    return _along(f.g, x, dim, variance, keepdim)


@_formula("norm", torch, torch.Tensor)
def _norm(
    f: _Terms, input: Node, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    require(p in (1, 2, "fro") and dtype in (None, input.dtype))
    if p == 1:
        return _along(f.g, input, dim, lambda rows: f.last("sum", f.abs(rows)), keepdim)
    return _along(f.g, input, dim, lambda rows: f.last("sqrt", f.sum(f.mul(rows, rows))), keepdim)


@_formula("normalize", functional)
def _normalize(f: _Terms, input: Node, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Node:
    return f.last("div", input, f.maximum(_norm(_Terms(f.g, torch.float32), input, p, dim, True), eps))


@_formula("softmax")
def _softmax(f: _Terms, input: Node, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Node:
    def softmax(rows: Node) -> Node:
        powers = f.exp(f.sub(rows, f.amax(rows)))
        return f.last("div", powers, f.sum(powers))

    require(dtype in (None, input.dtype, torch.float32))
    return _along(f.g, input, dim, softmax)


@_formula("log_softmax")
def _log_softmax(f: _Terms, input: Node, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Node:
    def log_softmax(rows: Node) -> Node:
        shifted = f.sub(rows, f.amax(rows))
        return f.last("sub", shifted, f.log(f.sum(f.exp(shifted))))

    require(dtype in (None, input.dtype, torch.float32))
    return _along(f.g, input, dim, log_softmax)


@_formula("layer_norm", functional)
def _layer_norm(
    f: _Terms,
    input: Node,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    centres: bool = True,
) -> Node:
    g, count = f.g, len(normalized_shape)
    require(input.dtype in FLOATS and all(map(g.sizes.equal, input.dims[-count:], normalized_shape)))
    rows = g.reshape(input, (*input.dims[:-count], product(normalized_shape)))
    rows = f.centre(rows) if centres else rows
    result = g.reshape(f.mul(rows, f.rsqrt(f.add(f.mean_square(rows), eps))), input.dims)
    result = result if weight is None else f.mul(result, weight)
    return f.last("add", result, bias) if bias is not None else f.last("cast", result)


@_formula("rms_norm", functional, torch)
def _rms_norm(f: _Terms, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    require(eps is not None or input.dtype == torch.float32)
    return _layer_norm(
        f, input, normalized_shape, weight, None, torch.finfo(input.dtype).eps if eps is None else eps, False
    )

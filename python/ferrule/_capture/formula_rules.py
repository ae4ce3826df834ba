"""Rules for the functions of each element, and for norms. They become formulas, or steps over integers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture import integers
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, INTEGERS, Node, OnlyDims, is_size, require
from ferrule._capture.rules import rule
from ferrule._capture.sizes import Polynomial, product
from ferrule._capture.view_rules import cast, filled, listed, narrow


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

    if compares and float in map(type, operands) and not any(x.dtype.is_floating_point for x in nodes):
        require(torch.get_default_dtype() == torch.float32)

    def promoted(x: Any) -> Any:
        x = g.scalar(x) if compares and type(x) is Polynomial else x
        if type(x) is not Node:
            return _rounded(x, dtype) if compares and type(x) in (int, float) else x
        is_exact = x.dtype in (dtype, torch.bool) or (x.dtype.is_floating_point and not compares)
        return x if is_exact else g.formula("cast", [x], dtype)

    return [*map(promoted, operands)] if dtype in FLOATS[1:] else operands


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()


class Terms:
    """`f.mul(a, b)` is a float32 term of a formula, and `f.last("mul", a, b)` is the call's result."""

    def __init__(self, g: Graph, dtype: torch.dtype) -> None:
        self.g, self.dtype = g, dtype

    def last(self, name: str, *operands: Any) -> Node:
        return self.g.formula(name, _promoted(self.g, name, operands), self.dtype)

    def __getattr__(self, name: str) -> Callable[..., Node]:
        return functools.partial(
            Terms(self.g, torch.float32 if self.dtype in FLOATS else self.dtype).last, name
        )


def formula_rule(names: str, *homes: Any) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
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
            return function(Terms(g, dtype), *args, **kwargs)

        in_place = [f"__i{name[2:]}" if name.startswith("__") else f"{name}_" for name in names.split()]
        rule(" ".join([names, *in_place]), *([homes] if homes else []))(apply)
        return function

    return register


def _plain(name: str, order: int, f: Terms, *operands: Any) -> Node:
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
    formula_rule(f"{_name} __{_name}__")(lambda f, input, name=_name: f.last(name, input))
for _names, _name, _order in [
    ("mul multiply __mul__ __rmul__", "mul", 1),
    ("__rsub__ rsub", "sub", -1),
    ("__rdiv__ __rtruediv__", "div", -1),
    ("__rpow__", "pow", -1),
    ("maximum", "maximum", 1),
    ("minimum", "minimum", 1),
    ("gt __gt__", "gt", 1),
    ("ge __ge__", "ge", 1),
    ("lt __lt__", "gt", -1),
    ("le __le__", "ge", -1),
    ("eq __eq__", "eq", 1),
]:
    formula_rule(_names)(functools.partial(_plain, _name, _order))


@formula_rule("add __add__ __radd__")
def _add(f: Terms, input: Any, other: Any, *, alpha: Any = 1) -> Node:
    if f.dtype == torch.bool:
        return f.last("maximum", input, other) if alpha == 1 else _elsewhere(f, input, other)
    return f.last("add", input, other if alpha == 1 else f.mul(other, alpha))


@formula_rule("sub subtract __sub__")
def _sub(f: Terms, input: Any, other: Any, *, alpha: Any = 1) -> Node:
    return f.last("sub", input, other if alpha == 1 else f.mul(other, alpha))


@formula_rule("div divide true_divide __truediv__ __div__")
def _div(f: Terms, input: Any, other: Any, *, rounding_mode: Any = None) -> Node:
    if not rounding_mode:
        return f.last("div", input, other)
    return _of_integers(f"{rounding_mode}_divide", 1, f, input, other)


def _of_integers(name: str, order: int, f: Terms, *operands: Any) -> Node:
    return f.last(name, *operands[::order]) if f.dtype in INTEGERS else _elsewhere(f, *operands)


for _names, _name, _order in [
    ("floor_divide __floordiv__", "floor_divide", 1),
    ("__rfloordiv__", "floor_divide", -1),
    ("remainder __mod__", "remainder", 1),
    ("__rmod__", "remainder", -1),
    ("fmod", "fmod", 1),
]:
    formula_rule(_names)(functools.partial(_of_integers, _name, _order))


@formula_rule("round")
def _elsewhere(f: Terms, *operands: Any) -> Node:
    raise OnlyDims(f.g.broadcast(*(x.dims for x in operands if type(x) is Node)))


formula_rule("ceil")(lambda f, x: f.last("neg", f.floor(f.neg(x))))
formula_rule("sign")(lambda f, x: f.last("sub", f.gt(x, 0), f.gt(0, x)))
formula_rule("isnan")(lambda f, x: f.last("eq", f.eq(x, x), 0))
formula_rule("isinf")(lambda f, x: f.last("maximum", f.eq(x, torch.inf), f.eq(x, -torch.inf)))
formula_rule("isfinite")(lambda f, x: f.last("minimum", f.gt(x, -torch.inf), f.gt(torch.inf, x)))


@formula_rule("ne __ne__")
def _ne(f: Terms, a: Any, b: Any) -> Node:
    return f.last("eq", f.eq(a, b), 0)


def _bitwise(name: str, f: Terms, a: Any, b: Any) -> Node:
    if f.dtype != torch.bool or name == "xor":
        return integers.formula(f.g, f"bitwise_{name}", [a, b], f.dtype, None)
    return f.last("minimum" if name == "and" else "maximum", a, b)


def _logical(name: str, f: Terms, a: Node, b: Node) -> Node:
    require(f.dtype == torch.bool)
    return _bitwise(name, f, cast(f.g, torch.bool, a), cast(f.g, torch.bool, b))


for _name in ("and", "or", "xor"):
    formula_rule(f"__{_name}__ __r{_name}__ bitwise_{_name}")(functools.partial(_bitwise, _name))
    formula_rule(f"logical_{_name}")(functools.partial(_logical, _name))
formula_rule("logical_not")(lambda f, x: f.last("eq", x, 0))
formula_rule("__invert__ bitwise_not")(
    lambda f, x: f.last("eq", x, 0) if f.dtype == torch.bool else f.last("sub", f.neg(x), 1)
)


@formula_rule("diff")
def _diff(f: Terms, input: Node, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Node:
    require(n == 1 and f.dtype != torch.bool)
    parts = [part for part in (prepend, input, append) if part]
    x = f.g.cat(parts, dim, f.dtype) if parts[1:] else input
    count = x.dims[dim] - 1
    return f.last("sub", *(narrow(f.g, f.dtype, x, dim, start, count) for start in (1, 0)))


def _triangle(is_lower: bool, f: Terms, input: Node, diagonal: Any = 0) -> Node:
    require(is_size(diagonal))
    g, (rows, columns) = f.g, input.dims[-2:]
    sides = [g.reshape(integers.arange(g, rows, diagonal), (rows, 1)), integers.arange(g, columns)]
    return f.last("where", g.formula("ge", sides if is_lower else sides[::-1], torch.bool), input, 0)


formula_rule("tril")(functools.partial(_triangle, True))
formula_rule("triu")(functools.partial(_triangle, False))


@rule("arange")
def _arange(g: Graph, result_dtype: Any, /, *limits: Any, **options: Any) -> Node:
    given = dict(
        zip(
            ("end",) if len(limits) == 1 and "end" not in options else ("start", "end", "step"),
            limits,
            strict=False,
        )
    )
    named: dict[str, Any] = {"start": 0, "end": None, "step": 1, **options, **given}
    start, end, step = named["start"], named["end"], named["step"]
    if type(step) is float and step.is_integer() and result_dtype == torch.int64:
        step = int(step)
    require(is_size(start) and is_size(end) and type(step) is int and options.get("out") is None)
    distance = end - start if step > 0 else start - end
    require(g.sizes.at_least(distance, 0))
    count = g.sizes.apply("floordiv", distance + abs(step) - 1, abs(step))
    if result_dtype not in (torch.int64, torch.int32, torch.float32):
        raise OnlyDims((count,))
    return cast(g, result_dtype, integers.arange(g, count, start, step))


@rule("eye", (torch,))
def _eye(g: Graph, result_dtype: Any, /, n: Any, m: Any = None, **options: Any) -> Node:
    m = n if m is None else m
    require(is_size(n) and is_size(m) and options.get("out") is None)
    rows, columns = g.reshape(integers.arange(g, n), (n, 1)), integers.arange(g, m)
    return cast(g, result_dtype, g.formula("eq", [rows, columns], torch.bool))


@rule("tensor as_tensor scalar_tensor", (torch,))
def _tensor(g: Graph, result_dtype: Any, data: Any, /, **options: Any) -> Node:
    """Of sizes."""
    if is_size(data):
        return filled(g, result_dtype, (), data)
    require(type(data) in (list, tuple) and all(map(is_size, data)))
    return g.cat([filled(g, result_dtype, (1,), size) for size in data], 0, result_dtype)


@formula_rule("pow __pow__")
def _pow(f: Terms, input: Any, exponent: Any) -> Node:
    if type(exponent) is not Node and exponent in (2, 3):
        return f.last("mul", input if exponent == 2 else f.mul(input, input), input)
    if type(exponent) is not Node and exponent in (0.5, -0.5):
        return f.last("sqrt" if exponent > 0 else "rsqrt", input)
    return f.last("pow", input, exponent)


formula_rule("square")(lambda f, x: f.last("mul", x, x))
formula_rule("reciprocal")(lambda f, x: f.last("div", 1, x))
formula_rule("clamp_min")(lambda f, x, min: f.last("maximum", x, min))
formula_rule("clamp_max")(lambda f, x, max: f.last("minimum", x, max))
formula_rule("addcmul")(lambda f, x, a, b, *, value=1: f.last("add", x, f.mul(f.mul(a, value), b)))
formula_rule("where", torch)(lambda f, condition, input, other: f.last("where", condition, input, other))
formula_rule("where", torch.Tensor)(lambda f, a, test, b: f.last("where", test, a, b))
formula_rule("masked_fill")(lambda f, input, mask, value: f.last("where", mask, value, input))
formula_rule("gelu")(
    lambda f, x, approximate="none": f.last("gelu" if approximate == "none" else "gelu_tanh", x)
)
formula_rule("leaky_relu")(
    lambda f, x, negative_slope=0.01: f.last("where", f.gt(x, 0), x, f.mul(x, negative_slope))
)
formula_rule("elu")(lambda f, x, alpha=1.0: f.last("where", f.gt(x, 0), x, f.mul(f.expm1(x), alpha)))
formula_rule("logsigmoid")(lambda f, x: f.last("sub", f.minimum(x, 0), f.log1p(f.exp(f.neg(f.abs(x))))))
formula_rule("mish")(lambda f, x: f.last("mul", x, f.tanh(f.log1p(f.exp(x)))))


@formula_rule("clamp clip")
def _clamp(f: Terms, input: Node, min: Any = None, max: Any = None) -> Node:
    if max is None:
        return f.last("maximum", input, min)
    return f.last("minimum", input if min is None else f.maximum(input, min), max)


@formula_rule("hardtanh")
def _hardtanh(f: Terms, input: Node, min_val: Any = -1.0, max_val: Any = 1.0) -> Node:
    require(f.dtype in FLOATS)
    return _clamp(f, input, min_val, max_val)


formula_rule("relu6")(lambda f, x: _hardtanh(f, x, 0, 6))
formula_rule("hardsigmoid")(lambda f, x: f.last("div", f.minimum(f.maximum(f.add(x, 3), 0), 6), 6))
formula_rule("hardswish")(lambda f, x: f.last("div", f.mul(x, f.minimum(f.maximum(f.add(x, 3), 0), 6)), 6))


@formula_rule("prelu")
def _prelu(f: Terms, input: Node, weight: Node) -> Node:
    slopes = f.g.reshape(weight, (-1, *[1] * (len(input.dims) - 2)))
    require(
        len(input.dims) > 1
        and (f.g.sizes.equal(slopes.dims[0], 1) or f.g.sizes.equal(slopes.dims[0], input.dims[1]))
    )
    return f.last("where", f.gt(input, 0), input, f.mul(input, slopes))


@formula_rule("glu", functional)
def _glu(f: Terms, input: Node, dim: int = -1) -> Node:
    half = f.g.sizes.fix(input.dims[dim]) // 2
    return f.last(
        "mul",
        narrow(f.g, f.dtype, input, dim, 0, half),
        f.sigmoid(narrow(f.g, f.dtype, input, dim, half, half)),
    )


@formula_rule("softplus")
def _softplus(f: Terms, x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = f.mul(x, beta)
    return f.last("where", f.gt(scaled, threshold), x, f.div(f.log1p(f.exp(scaled)), beta))


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    rule(_name)(
        lambda g, dtype, /, *sizes, size=None, _value=_value, **_: filled(
            g, dtype, listed(sizes or (size,)), _value
        )
    )
    rule(f"new_{_name}")(
        lambda g, dtype, x, /, *sizes, size=None, _value=_value, **_: filled(
            g, dtype, listed(sizes or (size,)), _value
        )
    )
    rule(f"{_name}_like")(lambda g, dtype, x, /, _value=_value, **_: filled(g, dtype, x.dims, _value))
rule("full")(lambda g, dtype, /, size, fill_value, **_: filled(g, dtype, listed((size,)), fill_value))
rule("new_full")(lambda g, dtype, x, /, size, fill_value, **_: filled(g, dtype, listed((size,)), fill_value))
rule("full_like")(lambda g, dtype, x, /, fill_value, **_: filled(g, dtype, x.dims, fill_value))


@formula_rule("layer_norm", functional)
def _layer_norm(
    f: Terms,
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


@formula_rule("rms_norm", functional, torch)
def _rms_norm(f: Terms, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    require(eps is not None or input.dtype == torch.float32)
    return _layer_norm(
        f, input, normalized_shape, weight, None, torch.finfo(input.dtype).eps if eps is None else eps, False
    )

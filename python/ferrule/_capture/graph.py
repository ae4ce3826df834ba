"""What a trace records: a node for each tensor, which knows how PyTorch makes it, and perhaps how C can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ferrule._capture.sizes import Dims, Polynomial, Size, Sizes, exact_quotient, product

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
REDUCTIONS = {"sum", "mean", "mean_square", "amax"}
ROW_FUNCTIONS = {*REDUCTIONS, "centre", "rotate_half", "rotate_pairs"}
_READABLE = {
    *FLOATS,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
}
_MOST_RANK = 30


class Unfit(Exception):
    """Why a call cannot be a program."""


class Abandon(BaseException):
    """The call cannot go on under the tracer, and must start again without it."""


class Unsupported(Exception):
    """A rule does not know this form of a call, which then stays in PyTorch."""


class Call(NamedTuple):
    """Nodes and sizes stand for the tensors and integers in its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Node:
    """The kinds, with what `operands` and `detail` hold:

    input, state  given to each run; a state may be written
    weight        a tensor that outlives the call, which is the detail
    torch         only PyTorch can make it
    check         PyTorch must again give the detail, a value that Python code has seen
    view          of one operand; the detail is a method of Layout and its arguments
    formula       a function, named by the detail, of nodes and numbers
    cat           the operands end to end, along the detail
    step          a call of a declared operator; the detail is it and its arguments.
                  As an effect, it writes states in place
    result        of a step, or for a tensor that the step wrote, its new value; the detail says which
    assign        writes the second operand into the first, a view of a state
    """

    __slots__ = ("call", "detail", "dims", "dtype", "is_effect", "is_late", "kind", "operands")

    def __init__(
        self, kind: str, dims: Dims, dtype: Any, operands: Sequence[Any] = (), detail: Any = None
    ) -> None:
        self.kind, self.dims, self.dtype, self.operands, self.detail = kind, dims, dtype, operands, detail
        self.call: Call | None = None  # None for a part of a call
        self.is_effect = False  # it runs whether or not anything reads it
        # It depends on real work, so it cannot be computed before a program starts.
        self.is_late: bool = kind in ("step", "state") or any(type(o) is Node and o.is_late for o in operands)

    def root(self) -> Node:
        node = self
        while node.kind == "view":
            node = node.operands[0]
        return node


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict | slice):
        yield from leaves(
            [*value.values()] if isinstance(value, dict) else (value.start, value.stop, value.step)
        )
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return tuple([map_leaves(function, item) for item in value])
    if kind is list:
        return [map_leaves(function, item) for item in value]
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def is_size(value: Any) -> bool:
    return type(value) in (int, Polynomial)


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Graph:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.nodes: list[Node] = []

    def add(
        self, kind: str, dims: Sequence[Size], dtype: Any, operands: Sequence[Any] = (), detail: Any = None
    ) -> Node:
        require(len(dims) <= _MOST_RANK)
        self.nodes.append(Node(kind, tuple(dims), dtype, operands, detail))
        return self.nodes[-1]

    def dims(self, x: Node) -> Dims:
        x.dims = self.sizes.dims(x.dims)
        return x.dims

    def axis(self, x: Node, dim: Any, more: int = 0) -> int:
        require(type(dim) is int and len(x.dims) + more)
        return dim % (len(x.dims) + more)

    def broadcast(self, *shapes: Dims) -> Dims:
        rank, sizes = max(map(len, shapes), default=0), self.sizes
        dims: list[Size] = [1] * rank
        for shape in shapes:
            for d, size in enumerate(sizes.dims(shape), rank - len(shape)):
                if dims[d] == 1 or dims[d] == size:
                    dims[d] = size
                elif size == 1:
                    continue
                elif sizes.example(size) == sizes.example(dims[d]):
                    sizes.equal(size, dims[d])
                elif sizes.example(size) == 1:
                    sizes.fix(size)
                else:
                    sizes.fix(dims[d])
                    dims[d] = size
        return sizes.dims(dims)

    def view(self, x: Node, dims: Sequence[Size], *detail: Any) -> Node:
        return self.add("view", dims, x.dtype, (x,), detail)

    def reshape(self, x: Node, wanted: Sequence[Size]) -> Node:
        require(all(map(is_size, wanted)))
        dims, count = list(self.sizes.dims(wanted)), product(self.dims(x))
        if -1 in dims:
            rest = product(size for size in dims if size != -1)
            quotient = exact_quotient(count, rest)
            dims[dims.index(-1)] = self.sizes.apply("floordiv", count, rest) if quotient is None else quotient
        require(self.sizes.equal(product(dims), count))
        if tuple(dims) == x.dims:
            return x
        pairs = self._rotated(x, True)
        return (
            self.formula("rotate_pairs", [pairs], x.dtype)
            if pairs and pairs.dims == tuple(dims)
            else self.view(x, dims, "reshape")
        )

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        order = [self.axis(x, dim) for dim in order]
        return x if order == sorted(order) else self.view(x, [x.dims[d] for d in order], "permute", order)

    def swap(self, x: Node, a: int, b: int) -> Node:
        order, a, b = list(range(len(x.dims))), self.axis(x, a), self.axis(x, b)
        order[a], order[b] = b, a
        return self.permute(x, order)

    def expand(self, x: Node, dims: Dims) -> Node:
        require(self.broadcast(x.dims, dims) == self.sizes.dims(dims))
        return x if self.dims(x) == self.sizes.dims(dims) else self.view(x, dims, "expand")

    def narrow(self, x: Node, dim: int, start: Size, length: Size, step: int = 1) -> Node:
        dims = list(self.dims(x))
        if start == 0 and step == 1 and dims[dim] == self.sizes.simplify(length):
            return x
        dims[dim] = length
        return self.view(x, dims, "narrow", dim, start, step)

    def overwrite(self, whole: Node, part: Node, value: Node) -> Node:
        """`whole`, with `value` in place of its view `part`."""
        while part is not whole:
            require(part.kind == "view")
            outer, (method, *detail) = part.operands[0], part.detail
            if method == "reshape":
                value = self.reshape(value, outer.dims)
            elif method == "permute":
                value = self.permute(value, [detail[0].index(d) for d in range(len(outer.dims))])
            else:
                require(method == "narrow" and detail[2] == 1)
                dim, start, end = detail[0], detail[1], detail[1] + part.dims[detail[0]]
                spans = [self.sizes.dims(span) for span in ((0, start), (end, outer.dims[dim] - end))]
                before, after = ([self._piece(outer, dim, *span)] * (span[1] != 0) for span in spans)
                value = self.cat([*before, value, *after], dim, whole.dtype)
            part = outer
        return value

    def _piece(self, x: Node, dim: int, start: Size, length: Size) -> Node:
        """`narrow`, for what will not be written."""
        is_first = (
            x.kind == "cat" and x.detail == dim and (start, length) == (0, self.dims(x.operands[0])[dim])
        )
        return x.operands[0] if is_first else self.narrow(x, dim, start, length)

    def formula(
        self, name: str, operands: Sequence[Any], dtype: torch.dtype, dims: Dims | None = None
    ) -> Node:
        """Float32 cannot hold every integer, so arithmetic whose result is one stays in PyTorch."""
        nodes = [operand for operand in operands if type(operand) is Node]
        dims = self.broadcast(*(node.dims for node in nodes)) if dims is None else dims
        fits = all(
            o.dtype in _READABLE if type(o) is Node else type(o) in (int, float, bool) for o in operands
        )
        if not (fits and (dtype in FLOATS or dtype == torch.bool)) or (
            dtype == torch.bool
            and name != "where"
            and any(node.dtype not in (*FLOATS, torch.bool) for node in nodes)
        ):
            raise OnlyDims(dims)
        return self.add("formula", (*dims[:-1], 1) if name in REDUCTIONS else dims, dtype, operands, name)

    def cat(self, parts: Sequence[Node], dim: int, dtype: torch.dtype) -> Node:
        parts = [part for part in parts if part.dims != (0,)]
        dim, first = self.axis(parts[0], dim), parts[0].dims
        for part in parts:
            require(
                all(
                    d == dim or self.sizes.equal(a, b)
                    for d, (a, b) in enumerate(zip(first, part.dims, strict=True))
                )
            )
        parts = [part if part.dtype == dtype else self.formula("cast", [part], dtype) for part in parts]
        total: Size = 0
        for part in parts:
            total = total + part.dims[dim]
        joined = self.add("cat", (*first[:dim], total, *first[dim + 1 :]), dtype, parts, dim)
        halves = self._rotated(joined, False)
        return self.formula("rotate_half", [halves], dtype) if halves else joined

    def _rotated(self, joined: Node, in_pairs: bool) -> Node | None:
        """The x in cat(-x[..., h:], x[..., :h]), or in stack(-x[..., 1::2], x[..., ::2])."""
        if joined.kind != "cat" or len(joined.operands) != 2 or joined.detail != len(joined.dims) - 1:
            return None
        negated, first = joined.operands
        if in_pairs:
            if not all(
                part.kind == "view"
                and part.dims == (*part.operands[0].dims, 1)
                and part.detail == ("reshape",)
                for part in joined.operands
            ):
                return None
            negated, first = negated.operands[0], first.operands[0]
        if (negated.kind, negated.detail, first.kind) != ("formula", "neg", "view") or not first.dims:
            return None
        second, x, half, last = negated.operands[0], first.operands[0], first.dims[-1], len(first.dims) - 1
        step, start = (2, 1) if in_pairs else (1, half)
        slices = [(part.kind, part.operands, part.detail, part.dims[-1]) for part in (first, second)]
        wanted = [("view", (x,), ("narrow", last, at, step), half) for at in (0, start)]
        return x if slices == wanted and self.dims(x)[-1] == 2 * half else None


class OnlyDims(Unsupported):
    """The call stays in PyTorch, but its result's sizes are known."""

    def __init__(self, dims: Dims) -> None:
        self.dims = dims

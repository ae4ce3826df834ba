"""A trace's nodes in order, and the ways to add one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule._capture import integers
from ferrule._capture.nodes import FLOATS, INTEGERS, REDUCTIONS, Node, OnlyDims, is_size, leaves, require
from ferrule._capture.sizes import Dims, Polynomial, Size, Sizes, exact_quotient, product
from ferrule._torch.operator import Operator
from ferrule._torch.registry import builtin

_READABLE = {*FLOATS, *INTEGERS, torch.float64, torch.bool}
_MOST_RANK = 30


class Graph:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.nodes: list[Node] = []
        self.folded: set[Node] = set()  # the weights that are constants of the call's own
        self.parts: dict[Node, tuple[Node, ...]] = {}  # of complex numbers
        self.overwritten: dict[Node, set[Node]] = {}  # states, each with the nodes of its write
        self._scalars: dict[Any, Node] = {}

    def add(
        self, kind: str, dims: Sequence[Size], dtype: Any, operands: Sequence[Any] = (), detail: Any = None
    ) -> Node:
        require(len(dims) <= _MOST_RANK)
        self.nodes.append(Node(kind, tuple(dims), dtype, operands, detail))
        return self.nodes[-1]

    def constant(self, value: torch.Tensor) -> Node:
        self.folded.add(node := self.add("weight", value.shape, value.dtype, detail=value))
        return node

    def scalar(self, value: Size, dtype: torch.dtype = torch.int64) -> Node:
        """Other nodes share it, so it cannot stand for a call's result."""
        value = self.sizes.simplify(value)
        if (value, dtype) not in self._scalars:
            if type(value) is Polynomial:
                node = self.reshape(self.light("arange", (1,), torch.int64, 1, value, 0), ())
                node = integers.convert(self, node, dtype)
            else:
                node = self.constant(torch.tensor(value, dtype=dtype, device="cpu"))
            self._scalars[value, dtype] = node
        return self._scalars[value, dtype]

    def step(
        self, op: Operator, values: Sequence[Any], results: Sequence[tuple[Dims, Any]]
    ) -> tuple[Node, list[Node]]:
        """`results` are the sizes and dtype of each."""
        call = self.add(
            "step", (), None, [value for value in leaves(values) if type(value) is Node], (op, values)
        )
        call.forms = results
        return call, [self.add("result", *result, (call,), index) for index, result in enumerate(results)]

    def call(self, name: str, dims: Dims, dtype: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Of a built-in operator with one result."""
        op = builtin(name)
        return self.step(op, op.definition.signature.bind(args, kwargs), [(dims, dtype)])[1][0]

    def light(self, name: str, dims: Dims, dtype: Any, /, *args: Any) -> Node:
        """The same for one that is no real work, as those that make masks and positions are not."""
        result = self.call(name, dims, dtype, *args)
        call = result.operands[0]
        result.is_late = call.is_late = any(x.is_late for x in call.operands)
        return result

    def reads_overwritten(self, results: Sequence[Node]) -> bool:
        """Whether anything needs the old value of a state that a run writes in place."""
        return bool(self.overwritten) and (
            not self.overwritten.keys().isdisjoint(results)
            or any(
                type(x) is Node and x in self.overwritten and node not in self.overwritten[x]
                for node in self.nodes
                for x in leaves((node.operands, node.call and node.call[1:]))
            )
        )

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

    def fresh(self, x: Node) -> Node:
        """A new node with the same value, for a tensor that has memory of its own."""
        return self.view(x, x.dims, "reshape")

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
                require(method == "narrow")
                value = value if detail[2] == 1 else self._interleaved(outer, value, *detail)
                dim, start = detail[:2]
                end = start + (part if detail[2] == 1 else value).dims[dim]
                spans = [self.sizes.dims(span) for span in ((0, start), (end, outer.dims[dim] - end))]
                before, after = (([self._piece(outer, dim, *span)] if span[1] != 0 else []) for span in spans)
                value = self.cat([*before, value, *after], dim, whole.dtype)
            part = outer
        return value

    def _interleaved(self, outer: Node, value: Node, dim: int, start: Size, step: int) -> Node:
        """The run of `outer` from `start` on, with `value` at every `step`."""
        count = self.sizes.fix(value.dims[dim]) - 1
        if count <= 0:
            return value

        def shaped(x: Node, *sizes: int) -> Node:
            return self.reshape(x, (*outer.dims[:dim], *sizes, *outer.dims[dim + 1 :]))

        old = self.narrow(
            shaped(self.narrow(outer, dim, start, count * step), count, step), dim + 1, 1, step - 1
        )
        runs = self.cat([shaped(self.narrow(value, dim, 0, count), count, 1), old], dim + 1, outer.dtype)
        return self.cat([shaped(runs, count * step), self.narrow(value, dim, count, 1)], dim, outer.dtype)

    def _piece(self, x: Node, dim: int, start: Size, length: Size) -> Node:
        """`narrow`, for what will not be written."""
        is_first = (
            x.kind == "cat" and x.detail == dim and (start, length) == (0, self.dims(x.operands[0])[dim])
        )
        return x.operands[0] if is_first else self.narrow(x, dim, start, length)

    def formula(
        self, name: str, operands: Sequence[Any], dtype: torch.dtype, dims: Dims | None = None
    ) -> Node:
        """Float32 cannot hold every integer, so arithmetic on those becomes steps of its own."""
        nodes = [operand for operand in operands if type(operand) is Node]
        dims = self.broadcast(*(node.dims for node in nodes)) if dims is None else dims
        if dtype not in (*FLOATS, *INTEGERS, torch.bool) or not all(
            o.dtype in _READABLE if type(o) is Node else type(o) in (int, float, bool, Polynomial)
            for o in operands
        ):
            raise OnlyDims(dims)
        if integers.is_integral(name, operands, dtype):
            return integers.formula(self, name, operands, dtype, dims)
        if dtype == torch.bool and name != "where" and any(node.dtype == torch.float64 for node in nodes):
            raise OnlyDims(dims)
        operands = [self.scalar(o) if type(o) is Polynomial else o for o in operands]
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

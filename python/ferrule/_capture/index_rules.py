"""Rules for the functions that read or write the elements which some indices name."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ferrule._capture import integers
from ferrule._capture.formula_rules import Terms
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import Node, require
from ferrule._capture.rules import rule
from ferrule._capture.sizes import product
from ferrule._capture.view_rules import cast, copy, filled, index_by_slices, listed, unsqueeze

_INDICES = (torch.int64, torch.int32)
_MOST_REORDERED = 1 << 16  # elements of a weight or a cache, which would be copied at each run


def _take(g: Graph, x: Node, dims: list[int], rows: Node, at: int) -> Node:
    """`rows` counts through these dimensions, and its own take their place from dimension `at`."""
    rest = [d for d in range(len(x.dims)) if d not in dims]
    is_lasting, is_in_order = x.root().kind in ("weight", "state"), dims == [*range(len(dims))]
    require(is_in_order or not is_lasting or g.sizes.example(product(x.dims)) <= _MOST_REORDERED)
    count, width = (product(x.dims[d] for d in some) for some in (dims, rest))
    table = g.reshape(g.permute(x, dims + rest), (count, width))
    taken = g.light("take_rows", (*rows.dims, width), x.dtype, table, rows)
    taken, rank = g.reshape(taken, (*rows.dims, *(x.dims[d] for d in rest))), len(rows.dims)
    return g.permute(taken, [*range(rank, rank + at), *range(rank), *range(rank + at, len(taken.dims))])


def _parts(g: Graph, index: Any) -> list[Any]:
    """A list of integers indexes as a tensor of them does."""
    return [
        g.constant(torch.tensor(part, device="cpu"))
        if type(part) is list and {*map(type, part)} == {int}
        else part
        for part in (index if type(index) is tuple else (index,))
    ]


@rule("__getitem__")
def _index(g: Graph, dtype: Any, x: Node, index: Any) -> Node:
    parts = _parts(g, index)
    require(all(part.dtype in _INDICES for part in parts if type(part) is Node))
    x, tensors = index_by_slices(g, dtype, x, parts)
    if not tensors:
        return x
    require(all(ids.dims for ids in tensors.values()))  # PyTorch gives a view for one with none
    dims, rows = [*tensors], None
    for dim, ids in tensors.items():
        size = g.scalar(x.dims[dim])
        ids = integers.combine(g, "index", ids, size)
        rows = (
            ids if rows is None else integers.combine(g, "add", integers.combine(g, "mul", rows, size), ids)
        )
    assert rows
    return _take(g, x, dims, rows, dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0)


@rule("__setitem__")
def _set_items(g: Graph, dtype: Any, x: Node, index: Any, value: Any) -> Node:
    if type(index) is Node:
        require(index.dtype == torch.bool and all(map(g.sizes.equal, index.dims, x.dims)))
        require(type(value) is not Node or not value.dims)
        mask = g.reshape(index, (*index.dims, *[1] * (len(x.dims) - len(index.dims))))
        return Terms(g, dtype).last("where", mask, filled(g, dtype, (), value), x)
    part, tensors = index_by_slices(g, dtype, x, _parts(g, index))
    require(not tensors)
    return g.overwrite(x, part, copy(g, dtype, part, value))


@rule("index_select")
def _index_select(g: Graph, dtype: Any, input: Node, dim: Any, index: Node) -> Node:
    require(len(index.dims) == 1)
    return _take(g, input, [g.axis(input, dim)], index, g.axis(input, dim))


@rule("flip")
def _flip(g: Graph, dtype: Any, input: Node, *listing: Any, dims: Any = None) -> Node:
    for dim in listed(listing or (dims,)):
        size = input.dims[g.axis(input, dim)]
        input = _index_select(g, dtype, input, dim, integers.arange(g, size, size - 1, -1))
    return input


@rule("one_hot", (functional,))
def _one_hot(g: Graph, dtype: Any, tensor: Node, num_classes: int) -> Node:
    require(type(num_classes) is int and num_classes > 0)
    classes = integers.arange(g, num_classes)
    checked = _take(g, classes, [0], tensor, 0)  # which fails for a class that there is not
    return integers.combine(g, "eq", unsqueeze(g, dtype, checked, -1), classes)


def _rows_beside(g: Graph, x: Node, dim: int, index: Node) -> tuple[Node, Node]:
    rows, indices = g.swap(x, dim, -1), g.swap(index, dim, -1)
    require(all(map(g.sizes.equal, rows.dims[:-1], indices.dims[:-1])))
    return rows, indices


@rule("gather")
def _gather(g: Graph, dtype: Any, input: Node, dim: int, index: Node) -> Node:
    for d, size in enumerate(index.dims):
        if d != g.axis(input, dim):
            require(g.sizes.at_least(input.dims[d], size))
            input = g.narrow(input, d, 0, size)
    rows, indices = _rows_beside(g, input, dim, index)
    return g.swap(g.light("take_along_rows", indices.dims, dtype, rows, indices), dim, -1)


@rule("scatter scatter_")
def _scatter(
    g: Graph, dtype: Any, input: Node, dim: int, index: Node, src: Any = None, value: Any = None
) -> Node:
    rows, indices = _rows_beside(g, input, dim, index)
    if type(src) is Node:
        require(all(map(g.sizes.equal, src.dims, index.dims)))
        values = g.swap(cast(g, dtype, src), dim, -1)
    else:
        values = filled(g, dtype, indices.dims, value if src is None else src)
    return g.swap(g.call("put_along_rows", rows.dims, dtype, rows, indices, values), dim, -1)

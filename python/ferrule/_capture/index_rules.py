"""Rules for the functions that read or write the elements which some indices name."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ferrule._capture import integers
from ferrule._capture.formula_rules import Terms
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, INTEGERS, Call, Node, require
from ferrule._capture.rules import rule
from ferrule._capture.sizes import Size, product
from ferrule._capture.view_rules import cast, copy, filled, index_by_slices, listed, unsqueeze
from ferrule._torch.registry import builtin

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


def _put(g: Graph, x: Node, tensors: dict[int, Node], values: Node, accumulate: bool = False) -> Node:
    """`tensors` index adjacent dimensions."""
    require(values.dtype == x.dtype and all(ids.dtype in _INDICES for ids in tensors.values()))
    shared = g.broadcast(*(ids.dims for ids in tensors.values()))
    values = g.expand(values, (*x.dims[: min(tensors)], *shared, *x.dims[max(tensors) + 1 :]))
    indices = [tensors.get(d) for d in range(max(tensors) + 1)]
    step, _ = g.step(builtin("index_put_"), [x, indices, values, accumulate, False], [])
    return g.add("result", x.dims, x.dtype, (step,), -1)


def _not_negative(g: Graph, index: Node, size: Size) -> Node:
    """The same indices, in a step that fails for one that is out of range."""
    return _take(g, integers.arange(g, size), [0], index, 0)


@rule("index_copy index_copy_")
def _index_copy(g: Graph, dtype: Any, input: Node, dim: int, index: Node, source: Node) -> Node:
    dim = g.axis(input, dim)
    require(len(index.dims) == 1 and len(source.dims) == len(input.dims))
    wanted = (*input.dims[:dim], *index.dims, *input.dims[dim + 1 :])
    require(all(map(g.sizes.equal, source.dims, wanted)))
    return _put(g, input, {dim: _not_negative(g, index, input.dims[dim])}, source)


def write_state(g: Graph, call: Call) -> list[Node]:
    """The new value of a copy of a cache, whose new rows a run writes into the cache itself. Or nothing."""
    if call.function is not torch.Tensor.index_copy_ or len(call.args) != 4:
        return []
    state, dim, index, source = call.args
    if (state.kind, len(state.dims), dim, len(index.dims)) != ("state", 4, 2, 1) or state in g.overwritten:
        return []
    first, (batch, heads, _, width) = len(g.nodes), state.dims
    require(all(map(g.sizes.equal, source.dims, (batch, heads, *index.dims, width))))
    rows = [g.swap(source, 1, 2), g.swap(state, 1, 2), g.expand(index, (batch, *index.dims))]
    g.step(builtin("update_cache_with_indices"), rows, [])[0].is_effect = True
    written = g.fresh(state)
    written.call, g.overwritten[state] = Call(torch.Tensor.detach, (state,), {}), {*g.nodes[first:]}
    return [written]


@rule("__setitem__")
def _set_items(g: Graph, dtype: Any, x: Node, index: Any, value: Any) -> Node:
    if type(index) is Node and index.dtype == torch.bool:
        require(all(map(g.sizes.equal, index.dims, x.dims)))
        require(type(value) is not Node or not value.dims)
        mask = g.reshape(index, (*index.dims, *[1] * (len(x.dims) - len(index.dims))))
        return Terms(g, dtype).last("where", mask, filled(g, dtype, (), value), x)
    part, tensors = index_by_slices(g, dtype, x, _parts(g, index))
    if not tensors:
        return g.overwrite(x, part, copy(g, dtype, part, value))
    # PyTorch selects by an index with no dimensions, and moves separate ones to the front.
    require(all(ids.dims for ids in tensors.values()) and max(tensors) - min(tensors) == len(tensors) - 1)
    return g.overwrite(
        x, part, _put(g, part, tensors, value if type(value) is Node else filled(g, dtype, (), value))
    )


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
    checked = _not_negative(g, tensor, num_classes)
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


@rule("scatter_add scatter_add_")
def _scatter_add(g: Graph, dtype: Any, input: Node, dim: int, index: Node, src: Node) -> Node:
    dim, rank = g.axis(input, dim), len(input.dims)
    require(
        dtype in (*FLOATS, *INTEGERS)
        and len(index.dims) == rank
        and all(map(g.sizes.equal, src.dims, index.dims))
    )
    require(all(d == dim or g.sizes.equal(input.dims[d], index.dims[d]) for d in range(rank)))
    count = rank
    if index.kind == "view" and index.detail == ("expand",) and len(index.operands[0].dims) == rank:
        # Where the index is only repeated, whole rows are added.
        while count > dim + 1 and index.operands[0].dims[count - 1] == 1:
            count -= 1
        index = g.expand(g.reshape(index.operands[0], index.operands[0].dims[:count]), index.dims[:count])
    tensors = {
        d: _not_negative(g, index, size)
        if d == dim
        else g.reshape(integers.arange(g, size), (size, *[1] * (count - 1 - d)))
        for d, size in enumerate(input.dims[:count])
    }
    return _put(g, input, tensors, src, True)

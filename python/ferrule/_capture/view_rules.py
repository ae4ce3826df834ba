"""Rules for the functions that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, INTEGERS, Node, OnlyDims, is_size, require
from ferrule._capture.rules import RULES, rule
from ferrule._capture.sizes import Dims, Size, product


def listed(sizes: tuple[Any, ...]) -> Dims:
    """For functions that take a list, or its items."""
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    require(all(map(is_size, sizes)))
    return sizes


@rule("contiguous clone detach resolve_conj resolve_neg __pos__")
def _same(g: Graph, dtype: Any, x: Node, **options: Any) -> Node:
    return x


@rule("dropout dropout1d dropout2d dropout3d", (torch.nn.functional,))
def _dropout(
    g: Graph, dtype: Any, x: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Node:
    require(not training or p == 0)
    return x


@rule("view reshape")
def _reshape(g: Graph, dtype: Any, x: Node, *sizes: Any, shape: Any = None, size: Any = None) -> Node:
    return g.reshape(x, listed(sizes or (shape or size,)))


@rule("view_as reshape_as")
def _reshape_as(g: Graph, dtype: Any, x: Node, other: Node) -> Node:
    return g.reshape(x, other.dims)


@rule("flatten")
def _flatten(g: Graph, dtype: Any, x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    first, end = g.axis(x, start_dim), g.axis(x, end_dim) + 1
    return g.reshape(x, (*x.dims[:first], product(x.dims[first:end]), *x.dims[end:]))


@rule("unflatten")
def _unflatten(g: Graph, dtype: Any, x: Node, dim: int, sizes: Any) -> Node:
    dim = g.axis(x, dim)
    return g.reshape(x, (*x.dims[:dim], *sizes, *x.dims[dim + 1 :]))


@rule("unsqueeze")
def unsqueeze(g: Graph, dtype: Any, x: Node, dim: int) -> Node:
    dim = g.axis(x, dim, 1)
    return g.reshape(x, (*x.dims[:dim], 1, *x.dims[dim:]))


for _rank in (1, 2):
    rule(f"atleast_{_rank}d", (torch,))(
        lambda g, dtype, x, /, *, _rank=_rank: g.reshape(x, (*[1] * (_rank - len(x.dims)), *x.dims))
    )


@rule("squeeze")
def squeeze(g: Graph, dtype: Any, x: Node, dim: Any = None) -> Node:
    chosen = range(len(x.dims)) if dim is None else [g.axis(x, d) for d in listed((dim,))]
    return g.reshape(
        x, [size for d, size in enumerate(x.dims) if d not in chosen or not g.sizes.equal(size, 1)]
    )


@rule("permute")
def _permute(g: Graph, dtype: Any, x: Node, *order: Any, dims: Any = None) -> Node:
    return g.permute(x, [g.axis(x, d) for d in listed(order or (dims,))])


@rule("transpose swapaxes swapdims")
def _transpose(g: Graph, dtype: Any, x: Node, dim0: int, dim1: int) -> Node:
    return g.swap(x, dim0, dim1)


@rule("movedim moveaxis")
def _move(g: Graph, dtype: Any, x: Node, source: int, destination: int) -> Node:
    order = list(range(len(x.dims)))
    order.insert(g.axis(x, destination), order.pop(g.axis(x, source)))
    return g.permute(x, order)


@rule("t")
def _reverse(g: Graph, dtype: Any, x: Node) -> Node:
    return g.permute(x, range(len(x.dims))[::-1])


RULES[Tensor.T.__get__] = _reverse  # type: ignore[attr-defined]
RULES[Tensor.mT.__get__] = lambda g, dtype, x: g.swap(x, -1, -2)  # type: ignore[attr-defined]
RULES[Tensor.data.__get__] = _same  # type: ignore[attr-defined]


@rule("expand broadcast_to")
def _expand(g: Graph, dtype: Any, x: Node, *sizes: Any, size: Any = None) -> Node:
    wanted = listed(sizes or (size,))
    return g.expand(x, tuple(x.dims[d - len(wanted)] if n == -1 else n for d, n in enumerate(wanted)))


@rule("expand_as")
def _expand_as(g: Graph, dtype: Any, x: Node, other: Node) -> Node:
    return g.expand(x, other.dims)


def _tile(g: Graph, x: Node, counts: Dims, each: bool) -> Node:
    dims = (1,) * (len(counts) - len(x.dims)) + x.dims

    def paired(counts: Dims) -> Dims:
        return tuple(n for pair in zip(counts, dims, strict=True) for n in (pair[::-1] if each else pair))

    spread = g.expand(g.reshape(x, paired((1,) * len(dims))), paired(counts))
    return g.reshape(spread, [a * b for a, b in zip(counts, dims, strict=True)])


@rule("repeat")
def _repeat(g: Graph, dtype: Any, x: Node, *counts: Any) -> Node:
    return _tile(g, x, listed(counts), False)


@rule("repeat_interleave")
def _repeat_interleave(g: Graph, dtype: Any, x: Node, repeats: Size, dim: int) -> Node:
    require(is_size(repeats))
    return _tile(g, x, tuple(repeats if d == g.axis(x, dim) else 1 for d in range(len(x.dims))), True)


def _bound(g: Graph, index: Size, size: Size) -> Size:
    require(is_size(index))
    if not g.sizes.at_least(index, 0):
        return index + size if g.sizes.at_least(index + size, 0) else 0
    return index if g.sizes.at_least(size, index) else size


def _slice(g: Graph, x: Node, dim: int, part: slice) -> Node:
    size, step = x.dims[dim], 1 if part.step is None else part.step
    start = 0 if part.start is None else _bound(g, part.start, size)
    stop = size if part.stop is None else _bound(g, part.stop, size)
    require(type(step) is int and g.sizes.at_least(stop, start))
    return g.narrow(x, dim, start, g.sizes.apply("floordiv", stop - start + step - 1, step), step)


@rule("narrow")
def narrow(g: Graph, dtype: Any, x: Node, dim: int, start: Size, length: Size) -> Node:
    require(is_size(start) and is_size(length))
    dim = g.axis(x, dim)
    start = start if g.sizes.at_least(start, 0) else start + x.dims[dim]
    require(
        g.sizes.at_least(start, 0)
        and g.sizes.at_least(length, 0)
        and g.sizes.at_least(x.dims[dim], start + length)
    )
    return g.narrow(x, dim, start, length)


@rule("unfold", (Tensor,))
def _unfold(g: Graph, dtype: Any, x: Node, dimension: int, size: Size, step: Size) -> Node:
    dim, size, step = g.axis(x, dimension), g.sizes.fix(size), g.sizes.fix(step)
    require(g.sizes.at_least(x.dims[dim], size))
    count = g.sizes.apply("floordiv", x.dims[dim] - size, step) + 1
    return g.view(x, (*x.dims[:dim], count, *x.dims[dim + 1 :], size), "unfold", dim, step)


@rule("select")
def _select(g: Graph, dtype: Any, x: Node, dim: int, index: Size) -> Node:
    dim = g.axis(x, dim)
    return g.reshape(narrow(g, dtype, x, dim, index, 1), x.dims[:dim] + x.dims[dim + 1 :])


def index_by_slices(g: Graph, dtype: Any, x: Node, parts: Sequence[Any]) -> tuple[Node, dict[int, Node]]:
    """Also gives the tensors among the parts, by the dimension that each is left to index."""
    require(
        all(part is None or part is ... or type(part) in (slice, Node) or is_size(part) for part in parts)
    )
    dim, tensors = 0, {}
    for at, part in enumerate(parts):
        if part is ...:
            dim = len(x.dims) - sum(later is not None for later in parts[at + 1 :])
        elif is_size(part):
            x = _select(g, dtype, x, dim, part)
        elif type(part) is Node:
            tensors[dim] = part
            dim += 1
        else:
            x = unsqueeze(g, dtype, x, dim) if part is None else _slice(g, x, dim, part)
            dim += 1
    return x, tensors


@rule("copy_ fill_")
def copy(g: Graph, dtype: Any, x: Node, src: Any, non_blocking: bool = False) -> Node:
    if type(src) is not Node:
        return filled(g, dtype, x.dims, src)
    return g.fresh(g.expand(cast(g, dtype, src), x.dims))


rule("zero_")(lambda g, dtype, x: filled(g, dtype, x.dims, 0))


def filled(g: Graph, dtype: Any, dims: Dims, value: Any) -> Node:
    require(all(g.sizes.at_least(size, 0) for size in dims))
    if dtype == torch.bool and type(value) is Node:
        value = cast(g, dtype, value)
    elif dtype == torch.bool:
        value = not g.sizes.equal(value, 0) if is_size(value) else bool(value)
    return g.formula("cast", [value], dtype, dims)


@rule("to type type_as float half bfloat16 double bool long int short cpu")
def cast(g: Graph, dtype: torch.dtype, x: Node, /, *args: Any, **options: Any) -> Node:
    if x.dtype == dtype:
        return x
    if dtype == torch.bool and x.dtype not in INTEGERS:
        return g.formula("eq", [g.formula("eq", [x, 0], dtype), 0], dtype)
    return g.formula("cast", [x], dtype)


@rule("split split_with_sizes")
def _split(g: Graph, dtype: Any, x: Node, *args: Any, **named: Any) -> list[Node]:
    dim = g.axis(x, args[1] if len(args) > 1 else named.pop("dim", 0))
    lengths = args[0] if args else next(iter(named.values()))
    if is_size(lengths):
        each, total = g.sizes.fix(lengths), g.sizes.fix(x.dims[dim])
        lengths = [min(each, total - start) for start in range(0, total, each)]
    parts: list[Node] = []
    start: Size = 0
    for length in lengths:
        parts.append(narrow(g, dtype, x, dim, start, length))
        start = start + length
    require(g.sizes.equal(start, x.dims[dim]))
    return parts


@rule("tensor_split")
def _tensor_split(g: Graph, dtype: Any, x: Node, indices: Any, dim: int = 0) -> list[Node]:
    require(isinstance(indices, list | tuple))
    bounds = itertools.pairwise([None, *indices, None])
    return [_slice(g, x, g.axis(x, dim), slice(*pair)) for pair in bounds]


@rule("chunk")
def _chunk(g: Graph, dtype: Any, x: Node, chunks: int, dim: int = 0) -> list[Node]:
    require(type(chunks) is int)
    return _split(g, dtype, x, -(-g.sizes.fix(x.dims[dim]) // chunks), dim)


@rule("unbind")
def _unbind(g: Graph, dtype: Any, x: Node, dim: int = 0) -> list[Node]:
    return [_select(g, dtype, x, dim, index) for index in range(g.sizes.fix(x.dims[dim]))]


@rule("cat concat concatenate")
def _cat(g: Graph, dtype: Any, tensors: list[Node], dim: int = 0) -> Node:
    return g.cat(tensors, dim, dtype)


@rule("stack")
def _stack(g: Graph, dtype: Any, tensors: list[Node], dim: int = 0) -> Node:
    return g.cat([unsqueeze(g, dtype, x, dim) for x in tensors], dim, dtype)


def _border(g: Graph, x: Node, dim: int, length: Size, is_after: bool, mode: str, value: Any) -> list[Node]:
    size, dims = x.dims[dim], (*x.dims[:dim], length, *x.dims[dim + 1 :])
    if length == 0:
        return []
    if mode == "constant":
        return [filled(g, x.dtype, dims, value or 0)]
    require(g.sizes.at_least(size, {"replicate": 1, "circular": length, "reflect": length + 1}[mode]))
    if mode == "replicate":
        return [g.expand(g.narrow(x, dim, size - 1 if is_after else 0, 1), dims)]
    if mode == "circular":
        return [g.narrow(x, dim, 0 if is_after else size - length, length)]
    return [
        RULES[torch.flip](g, x.dtype, g.narrow(x, dim, size - 1 - length if is_after else 1, length), dim)
    ]


@rule("pad", (torch.nn.functional,))
def padded(g: Graph, dtype: Any, input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Node:
    require(all(map(is_size, pad)) and dtype in (*FLOATS, *INTEGERS, torch.bool))
    x = input
    for back in range(len(pad) // 2):
        dim, sides = len(x.dims) - 1 - back, pad[2 * back : 2 * back + 2]
        cuts = [0 if g.sizes.at_least(n, 0) else -n for n in sides]
        if cuts != [0, 0]:
            require(mode == "constant")
            x = narrow(g, dtype, x, dim, cuts[0], x.dims[dim] - cuts[0] - cuts[1])
        before, after = (_border(g, x, dim, sides[i] + cuts[i], i > 0, mode, value) for i in range(2))
        x = g.cat([*before, x, *after], dim, dtype)
    return x


@rule("roll")
def _roll(g: Graph, dtype: Any, input: Node, shifts: Any, dims: Any) -> Node:
    for shift, dim in zip(listed((shifts,)), listed((dims,)), strict=True):
        dim = g.axis(input, dim)
        size = input.dims[dim]
        kept = size - shift if g.sizes.at_least(shift, 0) else -shift
        require(g.sizes.at_least(kept, 0) and g.sizes.at_least(size, kept))
        input = g.cat([g.narrow(input, dim, kept, size - kept), g.narrow(input, dim, 0, kept)], dim, dtype)
    return input


@rule("cumprod")
def _same_dims(g: Graph, _: Any, x: Node, *args: Any, **options: Any) -> Node:
    raise OnlyDims(x.dims)

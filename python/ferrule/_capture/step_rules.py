"""Rules for the functions that become calls of declared operators."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture.graph import FLOATS, Call, Graph, Node, OnlyDims, leaves, require
from ferrule._capture.rules import RULES, rule
from ferrule._capture.sizes import Dims, product
from ferrule._capture.view_rules import index_by_slices, unsqueeze
from ferrule._torch.operator import Operator
from ferrule._torch.registry import operator_named

_MOST_CHOSEN = 256


@functools.cache
def builtin(name: str) -> Operator:
    return operator_named(f"ferrule::{name}")


def step(
    g: Graph, op: Operator, values: Sequence[Any], results: Sequence[tuple[Dims, Any]]
) -> tuple[Node, list[Node]]:
    """`results` are the sizes and dtype of each."""
    call = g.add("step", (), None, [value for value in leaves(values) if type(value) is Node], (op, values))
    return call, [g.add("result", dims, dtype, (call,), index) for index, (dims, dtype) in enumerate(results)]


def _call(g: Graph, name: str, dims: Dims, dtype: Any, *args: Any, **kwargs: Any) -> Node:
    op = builtin(name)
    return step(g, op, op.definition.signature.bind(args, kwargs), [(dims, dtype)])[1][0]


def _packed_linear(
    name: str, g: Graph, dtype: Any, x: Node, weight: Node, out_features: int, *args: Any, **kwargs: Any
) -> Node:
    """By far the commonest step, so its sizes are not asked of the contract."""
    require(type(out_features) is int)
    return _call(g, name, (*x.dims[:-1], out_features), dtype, x, weight, out_features, *args, **kwargs)


def _update_cache(g: Graph, dtype: Any, value: Node, cache: Node, start_pos: Any) -> Node:
    require(
        cache.root().kind == "state"
        and g.sizes.at_least(start_pos, 0)
        and g.sizes.at_least(cache.dims[1], start_pos + value.dims[1])
    )
    rows = g.narrow(cache, 1, start_pos, value.dims[1])
    require(all(map(g.sizes.equal, rows.dims, value.dims)))
    write = g.add("assign", (), None, (rows, value))
    write.is_effect = True
    return write


for _name in ("linear", "quantized_linear"):
    RULES[builtin(_name).public] = functools.partial(_packed_linear, _name)
RULES[builtin("update_cache").public] = _update_cache


@rule("matmul mm bmm __matmul__")
def _matmul(g: Graph, dtype: Any, a: Node, b: Node, *, rounds: bool = True) -> Node:
    """PyTorch does not round a product before its scale or its bias, which may cancel most of it."""
    require(len(a.dims) > 1 and len(b.dims) > 1 and g.sizes.equal(a.dims[-1], b.dims[-2]))
    batch = g.broadcast(a.dims[:-2], b.dims[:-2])
    dims = (*batch, a.dims[-2], b.dims[-1])
    if not a.dtype == b.dtype == dtype or dtype not in FLOATS:
        raise OnlyDims(dims)
    name, dtype = ("matmul", dtype) if rounds or dtype == torch.float32 else ("float32_matmul", torch.float32)
    if len(b.dims) == 2:
        rows = g.reshape(a, (product(a.dims[:-1]), a.dims[-1]))
        return g.reshape(_call(g, name, (rows.dims[0], dims[-1]), dtype, rows, b), dims)
    return _call(
        g, name, dims, dtype, g.expand(a, (*batch, *a.dims[-2:])), g.expand(b, (*batch, *b.dims[-2:]))
    )


@rule("linear", (functional,))
def _linear(g: Graph, dtype: Any, input: Node, weight: Node, bias: Node | None = None) -> Node:
    require(len(weight.dims) == 2)
    result = _matmul(g, dtype, input, g.swap(weight, 0, 1), rounds=bias is None)
    return result if bias is None else g.formula("add", [result, bias], dtype)


@rule("addmm baddbmm")
def _addmm(
    g: Graph, dtype: Any, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1
) -> Node:
    terms = [(_matmul(g, dtype, batch1, batch2, rounds=False), alpha), (input, beta)]
    scaled = [x if factor == 1 else g.formula("mul", [x, factor], torch.float32) for x, factor in terms]
    return g.formula("add" if beta != 0 else "cast", scaled[: 1 + (beta != 0)], dtype)


@rule("embedding", (functional,))
def _embedding(
    g: Graph, dtype: Any, input: Node, weight: Node, *, max_norm: Any = None, **for_training: Any
) -> Node:
    require(max_norm is None and len(weight.dims) == 2)
    return _call(g, "take_rows", (*input.dims, weight.dims[1]), dtype, weight, input)


def _from_start(index: torch.Tensor, size: int) -> torch.Tensor:
    return index.where(index >= 0, index + size)


def _rows(g: Graph, dtype: Any, matrix: Node, ids: Node) -> Node:
    rows = g.add("torch", ids.dims, ids.dtype)
    rows.call = Call(_from_start, (ids, matrix.dims[0]), {})
    return _embedding(g, dtype, rows, matrix)


@rule("__getitem__")
def _index(g: Graph, dtype: Any, x: Node, index: Any) -> Node:
    """Slices, or a vector of rows of a matrix, as when a model keeps some tokens' logits."""
    parts = index if type(index) is tuple else (index,)
    at = len(x.dims) - 2
    if (
        x.kind == "weight"
        and dtype in FLOATS
        and at == 0
        and type(index) is Node
        and index.dtype == torch.int64
    ):
        require(not index.is_late)
        return _rows(g, dtype, x, index)
    if not (x.is_late and 0 <= at < len(parts) and type(parts[at]) is Node):
        return index_by_slices(g, dtype, x, index)
    ids, others = parts[at], parts[:at] + parts[at + 1 :]
    require(ids.dtype == torch.int64 and len(ids.dims) == 1 and not ids.is_late)
    require(all(type(part) is slice and part == slice(None) for part in others))
    require(all(g.sizes.equal(size, 1) for size in x.dims[:at]))
    taken = _rows(g, dtype, g.reshape(x, x.dims[at:]), ids)
    return g.reshape(taken, (*x.dims[:at], *taken.dims))


@rule("topk")
def _topk(
    g: Graph, dtype: Any, input: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Node]:
    require(type(k) is int and k <= _MOST_CHOSEN and largest and input.dtype in FLOATS)
    rows = g.swap(input, dim, -1)
    # Scores of positions and clamped ones often tie, unlike a router's, and PyTorch orders ties its own way.
    is_flat = input.root().kind == "formula" and input.root().detail in (
        "relu",
        "maximum",
        "minimum",
        "floor",
    )
    require(k == 1 or (type(g.dims(rows)[-1]) is int and not is_flat))
    dims = (*rows.dims[:-1], k)
    results = step(g, builtin("top_k"), [rows, k], [(dims, input.dtype), (dims, torch.int64)])[1]
    return [g.swap(result, dim, -1) for result in results]


@rule("max")
def _max(g: Graph, dtype: Any, input: Node, dim: Any, keepdim: bool = False) -> list[Node]:
    if type(dim) is Node:
        return [g.formula("maximum", [input, dim], dtype)]
    dim = g.axis(input, dim)
    results = _topk(g, dtype, input, 1, dim)
    return results if keepdim else [g.reshape(x, x.dims[:dim] + x.dims[dim + 1 :]) for x in results]


@rule("argmax")
def _argmax(g: Graph, dtype: Any, *args: Any, **kwargs: Any) -> Node:
    return _max(g, dtype, *args, **kwargs)[1]


def _rows_beside(g: Graph, x: Node, dim: int, index: Node) -> tuple[Node, Node]:
    rows, indices = g.swap(x, dim, -1), g.swap(index, dim, -1)
    require(all(map(g.sizes.equal, rows.dims[:-1], indices.dims[:-1])))
    return rows, indices


@rule("gather")
def _gather(g: Graph, dtype: Any, input: Node, dim: int, index: Node) -> Node:
    if not (input.is_late or index.is_late):
        raise OnlyDims(index.dims)
    rows, indices = _rows_beside(g, input, dim, index)
    return g.swap(_call(g, "take_along_rows", indices.dims, dtype, rows, indices), dim, -1)


@rule("scatter scatter_")
def _scatter(
    g: Graph, dtype: Any, input: Node, dim: int, index: Node, src: Any = None, value: Any = None
) -> Node:
    rows, indices = _rows_beside(g, input, dim, index)
    if type(src) is Node:
        require(all(map(g.sizes.equal, src.dims, index.dims)))
        values = g.swap(src, dim, -1)
    else:
        require(dtype in FLOATS)
        values = g.formula("cast", [value if src is None else src], dtype, indices.dims)
    return g.swap(_call(g, "put_along_rows", rows.dims, dtype, rows, indices, values), dim, -1)


@rule("scaled_dot_product_attention", (functional,))
def _attention(
    g: Graph,
    dtype: Any,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node:
    equal, rank = g.sizes.equal, len(query.dims)
    require(
        dtype in FLOATS
        and not dropout_p
        and rank in (3, 4)
        and rank == len(key.dims) == len(value.dims)
        and type(scale) in (float, int, type(None))
    )
    q, k, v = (g.swap(x if rank == 4 else unsqueeze(g, dtype, x, 0), 1, 2) for x in (query, key, value))
    require(
        all(map(equal, k.dims, v.dims))
        and equal(q.dims[0], k.dims[0])
        and (enable_gqa or equal(q.dims[2], k.dims[2]))
    )
    require(not is_causal or g.sizes.at_least(k.dims[1], q.dims[1]))
    mask = attn_mask and g.expand(attn_mask, (q.dims[0], q.dims[2], q.dims[1], k.dims[1]))
    result = _call(g, "attention", q.dims, dtype, q, k, v, 0, mask, is_causal, scale, cross=not is_causal)
    return g.reshape(g.swap(result, 1, 2), query.dims)

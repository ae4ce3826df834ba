"""Rules for the functions that become calls of declared operators."""

from __future__ import annotations

import functools
import string
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, Node, OnlyDims, is_size, require
from ferrule._capture.rules import RULES, rule
from ferrule._capture.sizes import product
from ferrule._capture.view_rules import unsqueeze
from ferrule._torch.registry import builtin

_MOST_CHOSEN = 256


def _packed_linear(
    name: str, g: Graph, dtype: Any, x: Node, weight: Node, out_features: int, *args: Any, **kwargs: Any
) -> Node:
    """By far the commonest step, so its sizes are not asked of the contract."""
    require(type(out_features) is int)
    return g.call(name, (*x.dims[:-1], out_features), dtype, x, weight, out_features, *args, **kwargs)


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


def _packed_behind(g: Graph, x: Node, is_transposed: bool) -> Node | None:
    """The packed weight in x's own dtype, if x is all of its rows."""
    while x.kind == "view" and len(x.dims) == 2 and x.detail[0] == "permute":
        x, is_transposed = x.operands[0], not is_transposed
    if is_transposed or x.kind != "result" or x.operands[0].detail[0] is not builtin("embedding"):
        return None
    ids, packed, outputs, *_ = x.operands[0].detail[1]
    is_whole = ids in g.folded and ids.dims == (outputs,) and ids.detail.tolist() == [*range(outputs)]
    return packed if is_whole and packed.dtype == x.dtype else None


@rule("matmul mm bmm __matmul__")
def matmul(g: Graph, dtype: Any, a: Node, b: Node, *, rounds: bool = True) -> Node:
    """PyTorch does not round a product before its scale or its bias, which may cancel most of it."""
    require(len(a.dims) > 1 and len(b.dims) > 1 and g.sizes.equal(a.dims[-1], b.dims[-2]))
    batch = g.broadcast(a.dims[:-2], b.dims[:-2])
    dims = (*batch, a.dims[-2], b.dims[-1])
    if not a.dtype == b.dtype == dtype or dtype not in FLOATS:
        raise OnlyDims(dims)
    name, dtype = ("matmul", dtype) if rounds or dtype == torch.float32 else ("float32_matmul", torch.float32)
    if name == "matmul" and (packed := _packed_behind(g, b, True)):
        return _packed_linear("linear", g, dtype, a, packed, g.sizes.fix(dims[-1]))
    if name == "matmul" and (packed := _packed_behind(g, a, False)):
        columns = _packed_linear("linear", g, dtype, g.swap(b, -1, -2), packed, g.sizes.fix(dims[-2]))
        return g.swap(columns, -1, -2)
    if len(b.dims) == 2:
        rows = g.reshape(a, (product(a.dims[:-1]), a.dims[-1]))
        return g.reshape(g.call(name, (rows.dims[0], dims[-1]), dtype, rows, b), dims)
    return g.call(name, dims, dtype, g.expand(a, (*batch, *a.dims[-2:])), g.expand(b, (*batch, *b.dims[-2:])))


@rule("linear", (functional,))
def _linear(g: Graph, dtype: Any, input: Node, weight: Node, bias: Node | None = None) -> Node:
    require(len(weight.dims) == 2)
    result = matmul(g, dtype, input, g.swap(weight, 0, 1), rounds=bias is None)
    return result if bias is None else g.formula("add", [result, bias], dtype)


@rule("addmm baddbmm")
def _addmm(
    g: Graph, dtype: Any, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1
) -> Node:
    require(alpha != 0)  # PyTorch then passes over the product's NaNs
    terms = [(matmul(g, dtype, batch1, batch2, rounds=False), alpha), (input, beta)]
    scaled = [x if factor == 1 else g.formula("mul", [x, factor], torch.float32) for x, factor in terms]
    return g.formula("add" if beta != 0 else "cast", scaled[: 1 + (beta != 0)], dtype)


@rule("outer")
def _outer(g: Graph, dtype: Any, input: Node, vec2: Node) -> Node:
    require(input.dtype == vec2.dtype or dtype == torch.float32)
    return g.formula("mul", [unsqueeze(g, dtype, input, 1), vec2], dtype)


@rule("einsum")
def _einsum(g: Graph, dtype: Any, equation: str, *operands: Any) -> Node:
    """With a letter for each dimension. Of two operands, it is a batch of matrix products."""
    given, wanted = equation.replace(" ", "").split("->")
    if len(operands) == 1 and type(operands[0]) is Node:
        require(given.isalpha() and sorted(given) == sorted(wanted))
        return g.permute(operands[0], [*map(given.index, wanted)])
    (a, b), (left, right) = operands[0] if len(operands) == 1 else operands, given.split(",")
    if "..." in given:  # which must stand for as many dimensions in each
        count = len(a.dims) - len(left) + 3 if "..." in left else len(b.dims) - len(right) + 3
        unused = "".join([c for c in string.ascii_letters if c not in equation][:count])
        left, right, wanted = (own.replace("...", unused) for own in (left, right, wanted))
    require((left + right).isalpha() and len({*left}) == len(a.dims) and len({*right}) == len(b.dims))
    require(len(left) == len(a.dims) and len(right) == len(b.dims) and {*left} ^ {*right} <= {*wanted})
    sizes = dict(zip(right, b.dims, strict=True))
    require(all(g.sizes.equal(sizes.setdefault(c, n), n) for c, n in zip(left, a.dims, strict=True)))
    batch, inner = ([c for c in left if c in right and (c in wanted) == is_kept] for is_kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Node, letters: str, *groups: list[str]) -> Node:
        x = g.permute(x, [letters.index(c) for group in groups for c in group])
        return g.reshape(x, [product(sizes[c] for c in group) for group in groups])

    require(a.dtype == b.dtype == dtype and dtype in FLOATS)
    result = matmul(
        g, dtype, matrices(a, left, batch, rows, inner), matrices(b, right, batch, inner, columns)
    )
    order = batch + rows + columns
    return g.permute(g.reshape(result, [sizes[c] for c in order]), [order.index(c) for c in wanted])


@rule("embedding", (functional,))
def _embedding(
    g: Graph, dtype: Any, input: Node, weight: Node, *, max_norm: Any = None, **for_training: Any
) -> Node:
    require(max_norm is None and len(weight.dims) == 2)
    return g.call("take_rows", (*input.dims, weight.dims[1]), dtype, weight, input)


@rule("topk")
def topk(
    g: Graph, dtype: Any, input: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Node]:
    require(is_size(k) and largest and input.dtype in FLOATS)
    rows = g.swap(input, dim, -1)
    # Scores of positions and clamped ones often tie, unlike a router's, and PyTorch orders ties its own way.
    is_flat = input.root().kind == "formula" and input.root().detail in (
        "relu",
        "maximum",
        "minimum",
        "floor",
    )
    is_routing = (
        type(k) is int and k <= _MOST_CHOSEN and (k == 1 or (type(g.dims(rows)[-1]) is int and not is_flat))
    )
    require(is_routing or sorted)
    dims, op = (*rows.dims[:-1], k), builtin("top_k" if is_routing else "select_largest")
    results = g.step(op, [rows, k], [(dims, input.dtype), (dims, torch.int64)])[1]
    return [g.swap(result, dim, -1) for result in results]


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
    result = g.call("attention", q.dims, dtype, q, k, v, 0, mask, is_causal, scale, cross=not is_causal)
    return g.reshape(g.swap(result, 1, 2), query.dims)

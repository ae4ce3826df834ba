"""Rules for the functions behind PyTorch's recurrent layers and its multi-head attention."""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ferrule._capture.formula_rules import Terms
from ferrule._capture.graph import Graph
from ferrule._capture.image_rules import packed
from ferrule._capture.nodes import FLOATS, Node, require
from ferrule._capture.rules import RULES, rule
from ferrule._capture.step_rules import matmul
from ferrule._capture.view_rules import cast, unsqueeze
from ferrule._torch import private
from ferrule._torch.registry import builtin


def _one_direction(
    g: Graph, x: Node, states: Sequence[Node], weights: Sequence[Any], reverse: bool
) -> tuple[Node, list[Node]]:
    """Of [length, batch, inputs]. An LSTM has two states, and a GRU one. Gives y and the last states."""
    (of_input, of_hidden), (input_bias, bias) = weights[:2], (*weights, None, None)[2:4]
    (length, batch, _), width = x.dims, of_hidden.dims[1]
    require(x.dtype in FLOATS and all(own is None or own.dtype == x.dtype for own in (*states, *weights)))
    require(g.sizes.at_least(length, 1) and g.sizes.equal(of_hidden.dims[0], (2 + len(states)) * width))
    require(all(g.sizes.equal(a, b) for own in states for a, b in zip(own.dims, (batch, width), strict=True)))
    products = matmul(g, x.dtype, x, g.swap(of_input, 0, 1), rounds=False)
    products = products if input_bias is None else g.formula("add", [products, input_bias], torch.float32)
    values = [products, packed(g, unsqueeze(g, None, of_hidden, 0)), *states, bias, reverse]
    forms = [((length, batch, width), x.dtype), ((batch, width), x.dtype)][: len(states)]
    y, *cells = g.step(builtin("lstm" if states[1:] else "gru"), values, forms)[1]
    return y, [g.reshape(g.narrow(y, 0, 0 if reverse else length - 1, 1), (batch, width)), *cells]


@rule("lstm gru", (torch,))
def _recurrence(
    g: Graph,
    dtype: Any,
    input: Node,
    hx: Any,
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    require(type(has_biases) is bool and not (train and dropout))  # a packed sequence has one more argument
    firsts, each, directions = [hx] if type(hx) is Node else hx, 4 if has_biases else 2, 1 + bidirectional
    require(len(params) == each * directions * num_layers)
    require(all(g.sizes.equal(own.dims[0], directions * num_layers) for own in firsts))
    x, lasts = g.swap(input, 0, 1) if batch_first else input, []
    for layer in range(num_layers):
        results = []
        for index in range(layer * directions, (layer + 1) * directions):
            states = [g.reshape(g.narrow(own, 0, index, 1), own.dims[1:]) for own in firsts]
            y, last = _one_direction(g, x, states, params[index * each :][:each], index % directions > 0)
            results.append(y)
            lasts.append([unsqueeze(g, dtype, own, 0) for own in last])
        x = g.cat(results, 2, dtype) if bidirectional else results[0]
    return [
        g.swap(x, 0, 1) if batch_first else x,
        *(g.cat(own, 0, dtype) for own in zip(*lasts, strict=True)),
    ]


@rule("lstm_cell gru_cell", (torch,))
def _cell(g: Graph, dtype: Any, input: Node, hx: Any, *weights: Any) -> list[Node]:
    return _one_direction(g, unsqueeze(g, dtype, input, 0), [hx] if type(hx) is Node else hx, weights, False)[
        1
    ]


def _additive(g: Graph, mask: Node, dtype: Any) -> Node:
    require(mask.dtype in (torch.bool, dtype))
    return g.formula("where", [mask, -math.inf, 0], dtype) if mask.dtype == torch.bool else mask


def _attention_mask(g: Graph, a: Any, dims: Sequence[Any], dtype: Any) -> Node | None:
    """For scores of these sizes: [batch, heads, queries, keys]."""
    masks, (batch, heads, queries, keys) = [], dims
    forms: list[Any] = [(a.key_padding_mask, (batch, keys), (batch, 1, 1, keys))]
    if a.attn_mask and len(a.attn_mask.dims) == 3:
        forms.append((a.attn_mask, (batch * heads, queries, keys), dims))
    else:
        forms.append((a.attn_mask, (queries, keys), (queries, keys)))
    for mask, given, shown in forms:
        if mask:
            require(all(g.sizes.equal(*pair) for pair in zip(mask.dims, given, strict=True)))
            masks.append(g.reshape(_additive(g, mask, dtype), shown))
    return g.formula("add", masks, dtype) if masks[1:] else next(iter(masks), None)


def _in_heads(g: Graph, x: Node, heads: int) -> Node:
    return g.swap(g.reshape(x, (*x.dims[:2], heads, g.sizes.fix(x.dims[2]) // heads)), 1, 2)


def _joined(g: Graph, y: Node) -> Node:
    batch, heads, queries, width = y.dims
    return g.reshape(g.swap(y, 1, 2), (batch, queries, heads * width))


def _attend(
    g: Graph,
    operands: Sequence[Node],
    mask: Node | None,
    need_weights: bool,
    averages: bool,
    is_causal: bool = False,
) -> tuple[Node, list[Node]]:
    """Of [batch, heads, length, width]. Also gives the weights, if they are needed."""
    (q, k, v), dtype = operands, operands[0].dtype
    if not need_weights:
        return RULES[functional.scaled_dot_product_attention](
            g, dtype, q, k, v, mask, is_causal=is_causal
        ), []
    f = Terms(g, dtype)
    scores = matmul(
        g, dtype, f.last("mul", q, g.sizes.fix(q.dims[3]) ** -0.5), g.swap(k, 2, 3), rounds=not mask
    )
    shares = RULES[functional.softmax](g, dtype, f.last("add", scores, mask) if mask else scores, -1)
    return matmul(g, dtype, shares, v), [RULES[torch.mean](g, dtype, shares, 1) if averages else shares]


@rule("multi_head_attention_forward", (functional,))
def _multi_head_attention(g: Graph, dtype: Any, *args: Any, **kwargs: Any) -> list[Node]:
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    a = types.SimpleNamespace(**bound.arguments)
    require(not (a.bias_k or a.bias_v or a.static_k or a.static_v or a.add_zero_attn))
    require(dtype in FLOATS and not (a.training and a.dropout_p) and type(a.num_heads) is int)
    (queries, batch, width), keys, heads = a.query.dims, a.key.dims[0], a.num_heads
    width, linear = g.sizes.fix(width), functools.partial(RULES[functional.linear], g, dtype)
    require(all(map(g.sizes.equal, (*a.key.dims[:2], *a.value.dims[:2]), (keys, batch) * 2)))

    def projected(index: int, x: Node, own: Node) -> Node:
        weight = own if a.use_separate_proj_weight else g.narrow(a.in_proj_weight, 0, index * width, width)
        y = linear(
            g.swap(x, 0, 1), weight, a.in_proj_bias and g.narrow(a.in_proj_bias, 0, index * width, width)
        )
        return _in_heads(g, y, heads)

    separate = a.q_proj_weight, a.k_proj_weight, a.v_proj_weight
    q, k, v = map(projected, range(3), (a.query, a.key, a.value), separate)
    # Only then does PyTorch take the hint in place of the mask.
    is_causal = bool(a.is_causal and not a.key_padding_mask and not a.need_weights)
    mask = None if is_causal else _attention_mask(g, a, (batch, heads, queries, keys), dtype)
    y, weights = _attend(g, (q, k, v), mask, a.need_weights, a.average_attn_weights, is_causal)
    return [g.swap(linear(_joined(g, y), a.out_proj_weight, a.out_proj_bias), 0, 1), *weights]


def _native_mask(g: Graph, mask: Node, mask_type: Any, dims: Sequence[Any]) -> Node:
    """Whatever is not 0 hides a key."""
    batch, _, queries, keys = dims
    given, shown = {0: ((queries, keys), (1, 1, queries, keys)), 1: ((batch, keys), (batch, 1, 1, keys))}.get(
        mask_type, (dims, dims)
    )
    require(
        mask_type in (0, 1, 2) and all(g.sizes.equal(*pair) for pair in zip(mask.dims, given, strict=True))
    )
    return g.reshape(cast(g, torch.bool, mask), shown)


@rule(private.NATIVE_ATTENTION, (torch,))
def _native_attention(
    g: Graph,
    dtype: Any,
    query: Node,
    key: Node,
    value: Node,
    width: int,
    heads: int,
    in_weight: Node,
    in_bias: Node,
    out_weight: Node,
    out_bias: Node,
    mask: Node | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: Any = None,
) -> list[Node]:
    require(dtype in FLOATS and query is key is value and g.sizes.equal(query.dims[2], width))
    (batch, length, _), linear = query.dims, functools.partial(RULES[functional.linear], g, dtype)
    require(g.sizes.at_least(batch * length, 1))
    all_three = linear(query, in_weight, in_bias)
    operands = [_in_heads(g, g.narrow(all_three, 2, index * width, width), heads) for index in range(3)]
    hidden = mask and _native_mask(g, mask, mask_type, (batch, heads, length, length))
    y, weights = _attend(g, operands, hidden and _additive(g, hidden, dtype), need_weights, averages)
    if hidden:  # a query that sees no key gets NaN
        y = Terms(g, dtype).last("where", RULES[torch.all](g, torch.bool, hidden, -1, True), math.nan, y)
    return [linear(_joined(g, y), out_weight, out_bias), *weights]


@rule(private.NATIVE_ENCODER_LAYER, (torch,))
def _native_encoder_layer(g: Graph, dtype: Any, x: Node, width: int, heads: int, *rest: Any) -> Node:
    of_attention, (uses_gelu, norms_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    (mask, mask_type), linear = rest[15:], functools.partial(RULES[functional.linear], g, dtype)

    def attention(x: Node) -> Node:
        arguments: Any = (x, x, x, width, heads, *of_attention, mask, False, False, mask_type)
        return _native_attention(g, dtype, *arguments)[0]

    def feed_forward(x: Node) -> Node:
        return linear(
            Terms(g, dtype).last("gelu" if uses_gelu else "relu", linear(x, *layers[:2])), *layers[2:]
        )

    for block, own in ((attention, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(RULES[functional.layer_norm], g, dtype)
        x = Terms(g, dtype).last("add", x, block(norm(x, (width,), *own, eps) if norms_first else x))
        x = x if norms_first else norm(x, (width,), *own, eps)
    return x

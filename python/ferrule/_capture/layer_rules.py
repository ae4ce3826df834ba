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
from ferrule._capture.view_rules import unsqueeze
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
        return g.swap(g.reshape(y, (*y.dims[:2], heads, width // heads)), 1, 2)

    separate = a.q_proj_weight, a.k_proj_weight, a.v_proj_weight
    q, k, v = map(projected, range(3), (a.query, a.key, a.value), separate)
    # Only then does PyTorch take the hint in place of the mask.
    is_causal = bool(a.is_causal and not a.key_padding_mask and not a.need_weights)
    mask = None if is_causal else _attention_mask(g, a, (batch, heads, queries, keys), dtype)
    weights = []
    if a.need_weights:
        f = Terms(g, dtype)
        scores = matmul(
            g, dtype, f.last("mul", q, (width // heads) ** -0.5), g.swap(k, 2, 3), rounds=not mask
        )
        shares = RULES[functional.softmax](g, dtype, f.last("add", scores, mask) if mask else scores, -1)
        y = matmul(g, dtype, shares, v)
        weights = [RULES[torch.mean](g, dtype, shares, 1) if a.average_attn_weights else shares]
    else:
        y = RULES[functional.scaled_dot_product_attention](g, dtype, q, k, v, mask, is_causal=is_causal)
    y = linear(g.reshape(g.swap(y, 1, 2), (batch, queries, width)), a.out_proj_weight, a.out_proj_bias)
    return [g.swap(y, 0, 1), *weights]

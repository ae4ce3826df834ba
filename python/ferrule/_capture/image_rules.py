"""Rules for convolutions, pooling and resizing, and for their norms.

Their operators take channels last, so a result is a view of one that has them so."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ferrule._capture.formula_rules import Terms, formula_rule
from ferrule._capture.fusion import PANEL, channels_first, channels_last
from ferrule._capture.graph import Graph
from ferrule._capture.nodes import FLOATS, Node, is_size, require
from ferrule._capture.rules import RULES, rule
from ferrule._capture.sizes import Dims, Size, product
from ferrule._capture.view_rules import padded
from ferrule._torch.registry import builtin

_MOST_IN_A_WINDOW = 1 << 20
_MODES = {"nearest-exact": "nearest_exact", "bilinear": "linear", "bicubic": "cubic"}


def for_two_axes(value: Any, axes: int, otherwise: int) -> list[Any]:
    """One axis is the second of two."""
    values = [*value] if isinstance(value, list | tuple) else [value]
    return [otherwise] * (2 - axes) + values * (axes // len(values))


def same_padding(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[list[int], list[int]]:
    """Before the image, and after it."""
    totals = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    return [n // 2 for n in totals], [n - n // 2 for n in totals]


def _pair(value: Any, axes: int, otherwise: int) -> list[Any]:
    values = [*value] if isinstance(value, list | tuple) else [value]
    require(len(values) in (1, axes) and all(map(is_size, values)))
    return for_two_axes(values, axes, otherwise)


def _fixed(g: Graph, value: Any, axes: int, otherwise: int) -> list[int]:
    numbers = [*map(g.sizes.fix, _pair(value, axes, otherwise))]
    require(max(numbers) <= _MOST_IN_A_WINDOW)
    return numbers


def _has_width(g: Graph, vector: Node, width: Size) -> bool:
    return len(vector.dims) == 1 and g.sizes.equal(vector.dims[0], width)


def _images(g: Graph, x: Node, axes: int) -> Node:
    """As [batch, height, width, channels]."""
    require(x.dtype in FLOATS and len(x.dims) in (axes + 1, axes + 2))
    require(all(g.sizes.at_least(size, 1) for size in x.dims[-axes - 1 :]))
    x = x if len(x.dims) == axes + 2 else g.reshape(x, (1, *x.dims))
    x = g.permute(x, channels_last(axes + 2))
    return x if axes == 2 else g.reshape(x, (x.dims[0], 1, *x.dims[1:]))


def _as_given(g: Graph, y: Node, x: Node, axes: int) -> Node:
    y = y if axes == 2 else g.reshape(y, (y.dims[0], *y.dims[2:]))
    y = g.permute(y, channels_first(axes + 2))
    return y if len(x.dims) == axes + 2 else g.reshape(y, y.dims[1:])


class _Windows(NamedTuple):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[Size]
    end_padding: Sequence[Size]
    dilation: Sequence[int]

    def spans(self, g: Graph, x: Node) -> list[Size]:
        """How far a window can slide."""
        spans = [
            size + before + after - dilation * (kernel - 1) - 1
            for size, kernel, _, before, after, dilation in zip(x.dims[1:3], *self, strict=True)
        ]
        require(all(g.sizes.at_least(span, 0) for span in spans))
        return spans

    def result(self, g: Graph, x: Node, channels: Size) -> Dims:
        pairs = zip(self.spans(g, x), self.stride, strict=True)
        return x.dims[0], *(g.sizes.apply("floordiv", *pair) + 1 for pair in pairs), channels


_EACH_PIXEL = _Windows([1, 1], [1, 1], [0, 0], [0, 0], [1, 1])


def _is_zeros(x: Node) -> bool:
    return x.kind == "formula" and x.detail == "cast" and x.operands[0] == 0


def _with_own_padding(g: Graph, x: Node, w: _Windows) -> tuple[Node, _Windows]:
    """Zeros that the model joined to the images become the windows' padding."""
    if x.kind != "view" or x.detail != ("permute", channels_last(4)):
        return x, w
    inner, sides = x.operands[0], ([*w.padding], [*w.end_padding])
    while inner.kind == "cat" and inner.detail > 1:
        kept = [part for part in inner.operands if not _is_zeros(part)]
        if len(kept) != 1 or not g.sizes.at_least(kept[0].dims[inner.detail], 1):
            break
        for index, part in enumerate(inner.operands):
            if part is not kept[0]:
                sides[index > inner.operands.index(kept[0])][inner.detail - 2] += part.dims[inner.detail]
        inner = kept[0]
    if inner is x.operands[0] or not all(g.sizes.at_least(_MOST_IN_A_WINDOW, n) for n in sides[0] + sides[1]):
        return x, w
    return g.permute(inner, x.detail[1]), w._replace(padding=sides[0], end_padding=sides[1])


def _packed_convolution(g: Graph, dtype: Any, *args: Any, **kwargs: Any) -> Node:
    x, weight, channels, *rest = builtin("convolution").definition.signature.bind(args, kwargs)
    windows = _Windows(*rest[:5])
    require(type(channels) is int and all(type(n) is int for own in windows for n in own))
    x, windows = _with_own_padding(g, x, windows)
    dims = windows.result(g, x, channels)
    return g.call("convolution", dims, dtype, x, weight, channels, *windows, *rest[5:])


RULES[builtin("convolution").public] = _packed_convolution


def packed(g: Graph, matrices: Node) -> Node:
    """[groups, outputs, inputs], packed at each run, since the weight may be edited."""
    groups, outputs, inputs = map(g.sizes.fix, matrices.dims)
    panels = -(-outputs // PANEL)
    if groups > 1 and outputs % PANEL:
        matrices = padded(g, matrices.dtype, matrices, (0, 0, 0, -outputs % PANEL))
    rows = g.reshape(matrices, (-1, inputs))
    return g.call("pack_weight", (groups * panels, inputs, PANEL), rows.dtype, rows)


def _convolution(
    axes: int,
    g: Graph,
    dtype: Any,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> Node:
    x, groups = _images(g, input, axes), g.sizes.fix(groups)
    channels, each = map(g.sizes.fix, weight.dims[:2])
    require(channels and input.dtype == weight.dtype == dtype and (bias is None or bias.dtype == dtype))
    require(g.sizes.equal(x.dims[3], groups * each) and (bias is None or _has_width(g, bias, channels)))
    kernel, dilation = _fixed(g, weight.dims[2:], axes, 1), _fixed(g, dilation, axes, 1)
    if padding == "same":
        sides = same_padding(kernel, dilation)
    else:
        sides = (own := _fixed(g, 0 if padding == "valid" else padding, axes, 0)), own
    x, windows = _with_own_padding(g, x, _Windows(kernel, _fixed(g, stride, axes, 1), *sides, dilation))
    dims = windows.result(g, x, channels)
    if each == 1 and groups > 1:
        if channels > groups:
            copies = g.expand(g.reshape(x, (*x.dims, 1)), (*x.dims, channels // groups))
            x = g.reshape(copies, (*x.dims[:3], channels))
        weight = g.reshape(weight, (channels, *kernel))
        y = g.call("depthwise_convolution", dims, dtype, x, weight, *windows, "x0", [], bias)
    else:
        rows = g.swap(g.reshape(weight, (channels, each, -1)), 1, 2)
        weight = packed(g, g.reshape(rows, (groups, channels // groups, -1)))
        y = g.call("convolution", dims, dtype, x, weight, channels, *windows, "x0", [], [], bias, groups)
    return _as_given(g, y, input, axes)


def _transposed_convolution(
    axes: int,
    g: Graph,
    dtype: Any,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Size = 1,
    dilation: Any = 1,
) -> Node:
    x, groups = _images(g, input, axes), g.sizes.fix(groups)
    inputs, each = map(g.sizes.fix, weight.dims[:2])
    require(each and input.dtype == weight.dtype == dtype and g.sizes.equal(x.dims[3], inputs))
    require(bias is None or (bias.dtype == dtype and _has_width(g, bias, groups * each)))
    kernel, stride, dilation = (_fixed(g, own, axes, 1) for own in (weight.dims[2:], stride, dilation))
    padding, more = (_fixed(g, own, axes, 0) for own in (padding, output_padding))
    size = [
        (x.dims[1 + i] - 1) * stride[i] - 2 * padding[i] + dilation[i] * (kernel[i] - 1) + more[i] + 1
        for i in range(2)
    ]
    require(all(g.sizes.at_least(n, 1) for n in size))
    taps = math.prod(kernel)
    rows = g.permute(g.reshape(weight, (groups, inputs // groups, each, taps)), [0, 3, 2, 1])
    weight, width = packed(g, g.reshape(rows, (groups, taps * each, -1))), groups * taps * each
    arguments: Any = x, weight, width, *_EACH_PIXEL, "x0", [], [], None, groups, None, None, torch.float32
    terms = g.call("convolution", (*x.dims[:3], width), torch.float32, *arguments)
    terms, dims = g.reshape(terms, (*x.dims[:3], groups, taps, each)), (x.dims[0], *size, groups * each)
    y = g.call("overlap_add", dims, dtype, terms, size, kernel, stride, padding, dilation, bias, dtype)
    return _as_given(g, y, input, axes)


def _pool(axes: int, g: Graph, input: Node, how: str, ceil_mode: bool, *window: Any) -> Node:
    x = _images(g, input, axes)
    kernel, stride, padding, dilation = (
        _fixed(g, own, axes, otherwise) for own, otherwise in zip(window, (1, 1, 0, 1), strict=True)
    )
    size = []
    for i, span in enumerate(_Windows(kernel, stride, padding, padding, dilation).spans(g, x)):
        if ceil_mode:  # the last window starts before the padding after the image
            last = x.dims[1 + i] + padding[i] - 1
            span = g.sizes.apply("min", span + stride[i] - 1, last)
        size.append(g.sizes.apply("floordiv", span, stride[i]) + 1)
    dims = x.dims[0], *size, x.dims[3]
    y = g.call("pool", dims, x.dtype, x, how, kernel, stride, padding, dilation, bool(ceil_mode))
    return _as_given(g, y, input, axes)


def _max_pool(
    axes: int,
    g: Graph,
    dtype: Any,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    require(not return_indices)
    return _pool(axes, g, input, "max", ceil_mode, kernel_size, stride or kernel_size, padding, dilation)


def _mean_pool(
    axes: int,
    g: Graph,
    dtype: Any,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    require(divisor_override is None)
    how = "padded_mean" if count_include_pad else "mean"
    return _pool(axes, g, input, how, ceil_mode, kernel_size, stride or kernel_size, padding, 1)


def _resized(axes: int, g: Graph, input: Node, size: Any, mode: str, align_corners: bool = False) -> Node:
    x, size = _images(g, input, axes), _pair(size, axes, 1)
    require(all(g.sizes.at_least(n, 1) for n in size))
    y = g.call("interpolate", (x.dims[0], *size, x.dims[3]), x.dtype, x, size, mode, align_corners)
    return _as_given(g, y, input, axes)


def _adaptive_pool(axes: int, g: Graph, dtype: Any, input: Node, output_size: Any) -> Node:
    return _resized(axes, g, input, output_size, "area")


for _axes in (1, 2):
    rule(f"conv{_axes}d")(functools.partial(_convolution, _axes))
    rule(f"conv_transpose{_axes}d")(functools.partial(_transposed_convolution, _axes))
    rule(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    rule(f"avg_pool{_axes}d")(functools.partial(_mean_pool, _axes))
    rule(f"adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_pool, _axes))


@rule("interpolate", (functional,))
def _interpolate(
    g: Graph,
    dtype: Any,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Node:
    axes, mode = len(input.dims) - 2, _MODES.get(mode, mode)
    require(axes in (1, 2) and not antialias and mode in ("nearest", "area", *_MODES.values()))
    if size is None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * axes
        # With another factor, positions do not follow from the sizes.
        require(all(type(factor) in (int, float) and factor == int(factor) for factor in factors))
        size = [n * int(factor) for n, factor in zip(input.dims[2:], factors, strict=True)]
    return _resized(axes, g, input, size, mode, bool(align_corners))


@rule("group_norm", (functional,))
def _group_norm(
    g: Graph,
    dtype: Any,
    input: Node,
    num_groups: Size,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Node:
    (batch, channels, *size), rank = input.dims, len(input.dims)
    vectors = [x for x in (weight, bias) if x is not None]
    require(input.dtype in FLOATS and len({x.dtype for x in vectors}) < 2 and eps >= 0)
    require(all(x.dtype in (input.dtype, torch.float32) and len(x.dims) == 1 for x in vectors))
    groups, channels = g.sizes.fix(num_groups), g.sizes.fix(channels)
    require(g.sizes.at_least(product(size) * (channels // groups), 2))  # or PyTorch gives noise, or raises
    x = g.reshape(g.permute(input, channels_last(rank)), (batch, product(size), channels))
    y = g.call("group_norm", x.dims, x.dtype, x, groups, weight, bias, float(eps))
    return g.permute(g.reshape(y, (batch, *size, channels)), channels_first(rank))


@formula_rule("batch_norm", functional)
def _batch_norm(
    f: Terms,
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Node:
    g, vectors = f.g, [x for x in (running_mean, running_var, weight, bias) if x is not None]
    if training:  # as where a convolution standardises its weight
        require(running_mean is running_var is None and g.sizes.equal(input.dims[0], 1))
        return _instance_norm(g, f.dtype, input, None, None, weight, bias, eps=eps)
    require(f.dtype in FLOATS)
    require(all(_has_width(g, x, input.dims[1]) for x in vectors))
    scale = f.rsqrt(f.add(running_var, eps))
    scale = scale if weight is None else f.mul(scale, weight)
    shift = f.sub(0 if bias is None else bias, f.mul(running_mean, scale))
    dims = input.dims[1], *[1] * (len(input.dims) - 2)
    return f.last("add", f.mul(input, g.view(scale, dims, "reshape")), g.view(shift, dims, "reshape"))


@rule("instance_norm", (functional,))
def _instance_norm(
    g: Graph,
    dtype: Any,
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Node:
    if not use_input_stats:
        return _batch_norm(Terms(g, dtype), input, running_mean, running_var, weight, bias, eps=eps)
    require(running_mean is running_var is None and g.sizes.at_least(product(input.dims[2:]), 2))
    return _group_norm(g, dtype, input, input.dims[1], weight, bias, eps)


@rule("pixel_shuffle")
def _pixel_shuffle(g: Graph, dtype: Any, input: Node, upscale_factor: int) -> Node:
    (*batch, channels, height, width), n, at = input.dims, upscale_factor, len(input.dims) - 3
    channels = g.sizes.fix(channels) // n**2
    x = g.reshape(input, (*batch, channels, n, n, height, width))
    x = g.permute(x, [*range(at), *(at + d for d in (3, 1, 4, 2, 0))])
    return g.permute(
        g.reshape(x, (*batch, height * n, width * n, channels)), [*range(at), at + 2, at, at + 1]
    )

"""Max pooling with tap offsets in plain PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Pair = Sequence[int]


def _tap_positions(
    size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool, device: torch.device
) -> Tensor:
    """[taps, outputs] along one axis."""
    span = size + 2 * padding - dilation * (kernel - 1) - 1
    count = min(-(-span // stride) + 1, -(-(size + padding) // stride)) if ceil_mode else span // stride + 1
    return (
        torch.arange(kernel, device=device)[:, None] * dilation
        + torch.arange(count, device=device) * stride
        - padding
    )


def max_pool2d_with_offsets(
    x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    height, width = x.shape[-2:]
    rows, columns = (
        _tap_positions(
            x.shape[i - 2], kernel_size[i], stride[i], padding[i], dilation[i], ceil_mode, x.device
        )
        for i in range(2)
    )
    rows_inside, columns_inside = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
    first_inside = rows_inside.int().argmax(0)[:, None] * kernel_size[1] + columns_inside.int().argmax(0)
    least = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    values = x.new_full((*x.shape[:-2], *first_inside.shape), least)
    offsets = first_inside.expand(values.shape)
    for tap, (i, j) in enumerate(itertools.product(*map(range, kernel_size))):
        seen = x[..., rows[i].clamp(0, height - 1)[:, None], columns[j].clamp(0, width - 1)]
        wins = rows_inside[i][:, None] & columns_inside[j] & ((seen > values) | seen.isnan())
        values, offsets = torch.where(wins, seen, values), torch.where(wins, tap, offsets)
    return values, offsets.to(torch.int8)


def max_pool2d_offsets_to_indices(
    offsets: Tensor, kernel_size: Pair, input_size: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    taps = offsets.long()
    tops, lefts = (
        torch.arange(taps.shape[i - 2], device=taps.device) * stride[i] - padding[i] for i in range(2)
    )
    row = tops[:, None] + taps // kernel_size[1] * dilation[0]
    column = lefts + taps % kernel_size[1] * dilation[1]
    inside = (row >= 0) & (row < input_size[0]) & (column >= 0) & (column < input_size[1])
    return torch.where(inside, row * input_size[1] + column, -1)


def max_pool2d_backward(
    gradient: Tensor,
    offsets: Tensor,
    kernel_size: Pair,
    input_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    indices = max_pool2d_offsets_to_indices(offsets, kernel_size, input_size, stride, padding, dilation)
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).flatten(-2)
    # One spare element in front takes what belongs to the padding.
    sums = wide.new_zeros((*wide.shape[:-1], 1 + input_size[0] * input_size[1]))
    sums = sums.scatter_add(-1, indices.flatten(-2) + 1, wide)
    return sums[..., 1:].unflatten(-1, tuple(input_size)).to(gradient.dtype)

"""The compiler primitives in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def force_stride_order(x: Tensor, stride: Sequence[int]) -> Tensor:
    return x.new_empty_strided(x.shape, stride).copy_(x)


def _selected_positions(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """x[indices] for an x that holds its own row-major positions."""
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype == torch.bool and index.ndim:
            dim += index.ndim
        elif index.dtype in (torch.int64, torch.int32):
            torch.arange(x.shape[dim], device=x.device)[index.flatten()]  # raises if out of range
            dim += 1
        else:
            raise IndexError("index_put_: an index must be int64, int32 or a bool mask with dimensions")
    positions = torch.arange(x.numel(), device=x.device).view(x.shape)
    if all(index is None for index in indices):
        return positions
    return torch.ops.aten.index(positions, indices)


def index_put_(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    *,
    unsafe: bool = False,
) -> None:
    selected = _selected_positions(x, indices)
    while values.ndim > selected.ndim and values.shape[0] == 1:
        values = values[0]
    positions, values = selected.flatten(), values.expand(selected.shape).flatten()
    if not accumulate:
        order = torch.arange(len(positions), device=x.device)
        last = order.new_zeros(x.numel()).scatter_reduce(0, positions, order, "amax")
        positions = torch.where(last[positions] == order, positions, x.numel())
    with_spare = torch.cat([x.flatten(), x.new_zeros(1)])  # for the repeats that lose
    x.copy_(with_spare.index_put((positions,), values, accumulate)[:-1].view(x.shape))


def _round_to_odd(nearest: Tensor, error: Tensor) -> Tensor:
    """Of the two neighbours of nearest + error, the one that a second rounding cannot take for a tie."""
    plain = nearest.detach()
    even = plain.view(torch.int64 if plain.dtype == torch.float64 else torch.int32) & 1 == 0
    step = plain.nextafter((error.detach().sign() * torch.inf).to(plain.dtype)) - plain
    moves = even & (error.abs() > 0) & plain.isfinite()
    return torch.where(moves, nearest + step, nearest)


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Float64 has no wider type to work in, so there it is as fused as the device's addcmul."""
    groups = [[t.dtype for t in (a, b, c) if bool(t.ndim) == shaped] for shaped in (True, False)]
    stand_ins = [
        torch.empty(shape, dtype=functools.reduce(torch.promote_types, dtypes), device="meta")
        for shape, dtypes in zip(((1,), ()), groups, strict=True)
        if dtypes
    ]
    dtype = torch.result_type(stand_ins[0], stand_ins[-1])
    a, b, c = (t.to(dtype) for t in (a, b, c))
    if dtype.is_complex:
        return torch.addcmul(*(t.to(torch.complex128) for t in (c, a, b))).to(dtype)
    if not dtype.is_floating_point:
        return a * b + c
    if dtype == torch.float64:
        return torch.addcmul(c, a, b)
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    part = total - product
    total = _round_to_odd(total, (product - (total - part)) + (addend - part))
    single = total.float()
    return single if dtype == torch.float32 else _round_to_odd(single, total - single.double()).to(dtype)


def prepare_softmax_online(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.is_floating_point():
        amax = x.amax(dim, keepdim=True)
        gaps = amax.long() - x.long()  # negative only where int64 wrapped
        return amax, (-gaps.float()).exp().where(gaps >= 0, 0).sum(dim, keepdim=True)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    amax = wide.amax(dim, keepdim=True)
    return amax.to(x.dtype), (wide - amax).exp().sum(dim, keepdim=True).to(x.dtype)


def cumulative_max(x: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = x.cummax(-1)
    return values, indices


def search_sorted(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    return torch.searchsorted(rows.contiguous(), values.contiguous(), right=right)


def select_largest(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(k)
    return values, indices

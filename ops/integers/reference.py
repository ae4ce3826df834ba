"""Integers and booleans in plain PyTorch."""

import torch
from torch import Tensor


def arange(count: int, start: int = 0, step: int = 1) -> Tensor:
    return start + torch.arange(count) * step


def combine_integers(a: Tensor, b: Tensor, function: str, dtype: torch.dtype) -> Tensor:
    a, b = a.long(), b.long()
    if function == "index":
        one = a.new_ones(1)[((a < -b) | (a >= b)).long()]  # which raises for a bad index, in a graph too
        return (torch.where(a < 0, a + b, a) * one).to(dtype)
    if function == "trunc_divide":
        return torch.div(a, b, rounding_mode="trunc").to(dtype)
    return getattr(torch, function)(a, b).to(dtype)


def reduce_integers(x: Tensor, function: str, dtype: torch.dtype) -> Tensor:
    return getattr(torch, function)(x.long(), dim=-1, keepdim=True).to(dtype)


def cumulative_sum(x: Tensor) -> Tensor:
    return (x.double() if x.is_floating_point() else x).cumsum(-1).to(x.dtype)


def choose(test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(test, a, b)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)

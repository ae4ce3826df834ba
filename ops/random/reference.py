"""Seeds and counter-based random numbers in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def seed(device: torch.device) -> Tensor:
    return torch.randint(_LOWEST, _HIGHEST, (), device=device)


def seeds(count: int, device: torch.device) -> Tensor:
    return torch.randint(_LOWEST, _HIGHEST, (count,), device=device)


def lookup_seed(seeds: Tensor, index: int) -> Tensor:
    return seeds[index].clone()


def _philox(size: Sequence[int], seed: Tensor) -> tuple[Tensor, Tensor]:
    """The first two words of each element's block."""
    c0 = torch.arange(math.prod(size), device=seed.device).view(tuple(size)) & _WORD
    c1 = c2 = c3 = torch.zeros_like(c0)
    for step in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        k0, k1 = (seed & _WORD) + step * 0x9E3779B9, step * 0xBB67AE85
        c0, c1, c2, c3 = ((q >> 32) ^ c1 ^ k0) & _WORD, q & _WORD, ((p >> 32) ^ c3 ^ k1) & _WORD, p & _WORD
    return c0, c1


def random(size: Sequence[int], seed: Tensor, mode: str) -> Tensor:
    first, second = ((word & 0x7FFFFFFF).float() * (2.0**-31 - 2.0**-55) for word in _philox(size, seed))
    if mode == "rand":
        return first
    radius = (-2 * (1 - first).log().double()).sqrt()
    return (radius * (2 * math.pi * (1 - second).double()).cos()).float()


def randint(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    first, second = _philox(size, seed)
    bits, span = first | (second << 32), high - low
    # An unsigned remainder from signed arithmetic: dividing half the value leaves less than twice the span.
    if span <= _HIGHEST:
        bits = bits - ((bits >> 1) & _HIGHEST) // span * 2 * span
    wrapped = span if span <= _HIGHEST else span - 2**64
    return torch.where((bits ^ _LOWEST) >= span + _LOWEST, bits - wrapped, bits) + low

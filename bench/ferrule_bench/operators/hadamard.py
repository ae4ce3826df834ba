"""The Hadamard rows."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule_bench.operators.work import Row, Work


def _kronecker(factors: list[Tensor], x: Tensor) -> Tensor:
    """The matrix is the Kronecker product of `factors`, so each is a small matrix product."""
    inner = len(factors[-1])
    y = x.view(-1, inner) @ factors[-1].T
    for factor in reversed(factors[:-1]):
        y = factor @ y.view(-1, len(factor), inner)
        inner *= len(factor)
    return y.view(x.shape)


def work(rows: int, *splits: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Work:
    transform = ferrule.ops.hadamard_transform
    length = torch.Size(splits[0]).numel()
    x = torch.randn(rows, length).to(dtype)
    forms = {
        " x ".join(map(str, split)): partial(
            _kronecker, [transform(torch.eye(order)).T.contiguous().to(dtype) for order in split]
        )
        for split in splits
    }
    return Work(f"{rows} x {length}", (x,), transform, forms, next(iter(forms.values())), 2 * x.nbytes)


ROWS = [
    Row("hadamard-power-of-2", 5, work, ((512, (16, 16, 16), (64, 64)), (601, (8, 16, 16), (32, 64)))),
    Row("hadamard-mixed", 4, work, ((512, (28, 16, 32), (112, 128)), (601, (20, 16, 16), (80, 64)))),
]

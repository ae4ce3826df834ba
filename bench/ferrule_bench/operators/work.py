"""What a row of the operator table is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

Function = Callable[..., Any]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Work(NamedTuple):
    """One shape of a row. Every function takes `inputs`."""

    shape: str
    inputs: tuple[torch.Tensor, ...]
    ours: Function
    eager: Mapping[str, Function]  # the reasonable ways to write it in PyTorch
    compiled: Function  # the way that suits Inductor
    moved: int  # the bytes that must be read or written
    operations: int = 0
    written: tuple[int, ...] = ()  # the inputs that hold the result
    rotated: tuple[int, ...] = ()  # the weights that a decode step finds outside the caches
    summary: Function | None = None  # what must agree, where that is not the results themselves
    tolerance: float | None = None  # of the norm; the default goes by the dtype


class Row(NamedTuple):
    name: str
    target: float
    work: Function
    shapes: tuple[tuple[Any, ...], ...]  # the arguments of `work`: a usual shape, then an odd one

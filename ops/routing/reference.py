"""Choosing and indexing in plain PyTorch."""

import torch
from torch import Tensor

# PyTorch cannot gather or scatter every dtype, but it can these.
_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _bits(x: Tensor) -> Tensor:
    return x.view(_OF_SIZE[x.element_size()])


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1])


def take_along_rows(x: Tensor, indices: Tensor) -> Tensor:
    return _bits(x).gather(-1, indices.long()).view(x.dtype)


def put_along_rows(x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return _bits(x).scatter(-1, indices.long(), _bits(values)).view(x.dtype)

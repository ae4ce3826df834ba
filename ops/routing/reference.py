"""Choosing and indexing in plain PyTorch."""

from torch import Tensor


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1])


def take_along_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(-1, indices.long())


def put_along_rows(x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return x.scatter(-1, indices.long(), values)

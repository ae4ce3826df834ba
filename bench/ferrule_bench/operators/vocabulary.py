"""The vocabulary row."""

from __future__ import annotations

import torch
from torch import Tensor

import ferrule
from ferrule_bench.operators.work import Row, Work

_SHARD = _START, _END, _PADDING, _ADDED_START, _ADDED_END = 8000, 16000, 64, 32000, 32256


def _plain(ids: Tensor) -> tuple[Tensor, Tensor]:
    original, added = (ids >= _START) & (ids < _END), (ids >= _ADDED_START) & (ids < _ADDED_END)
    mask = ~(original | added)
    offsets = torch.where(added, _ADDED_START - (_END - _START) - _PADDING, _START)
    return (ids - offsets).masked_fill_(mask, 0), mask


def work(count: int) -> Work:
    mask = ferrule.ops.get_masked_input_and_mask
    ids = torch.randint(33000, (count,))
    return Work(
        f"{count} int64", (ids,), lambda ids: mask(ids, *_SHARD), {"plain": _plain}, _plain, 17 * count
    )


ROWS = [Row("vocabulary-mask", 6, work, ((4096,), (3001,)))]

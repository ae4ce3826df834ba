"""Finds the parameters whose memory another tensor shares. A packed copy would not follow that tensor."""

from __future__ import annotations

import collections
import gc

import torch
from torch import Tensor, nn

from ferrule._torch import private


def _has_memory(tensor: Tensor) -> bool:
    is_dense = private.is_real(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.numel() > 0


def _span(tensor: Tensor) -> range:
    """Of bytes in its storage."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _overlap(first: Tensor, second: Tensor) -> bool:
    a, b = _span(first), _span(second)
    if a.stop <= b.start or b.stop <= a.start:
        return False
    if first.is_contiguous() or second.is_contiguous() or first.itemsize != second.itemsize:
        return True
    # Such as two parts of a fused matrix's columns.
    marks = torch.zeros(max(a.stop, b.stop) // first.itemsize, dtype=torch.bool)
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _aliased(parameters: list[Tensor]) -> list[Tensor]:
    sharers: dict[int, list[Tensor]] = collections.defaultdict(list)
    for value in gc.get_objects():
        if type(value) in (Tensor, nn.Parameter) and _has_memory(value):
            sharers[private.storage_of(value)].append(value)
    return [
        parameter
        for parameter in parameters
        if any(t is not parameter and _overlap(parameter, t) for t in sharers[private.storage_of(parameter)])
    ]


def aliased_parameters(model: nn.Module) -> set[Tensor]:
    """Only what Python holds counts: the graph of an earlier call has views too, but never writes them."""
    found: list[Tensor] = [p for p in model.parameters() if _has_memory(p) and private.storage_users(p) > 1]
    if found and (found := _aliased(found)):
        gc.collect()  # the other tensors may be garbage
        found = _aliased(found)
    return set(found)

"""Finds the parameters that something outside the model shares. A packed copy would not follow that."""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import gc
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ferrule._capture import heap
from ferrule._torch import private

_BUFFERS = {numpy.ndarray, numpy.memmap, numpy.matrix, bytearray, array.array}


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


def _sharing_with_tensors(parameters: list[Tensor]) -> list[Tensor]:
    sharers: dict[int, list[Tensor]] = collections.defaultdict(list)
    for value in heap.objects():
        if type(value) in (Tensor, nn.Parameter) and _has_memory(value):
            sharers[private.storage_of(value)].append(value)
    return [
        parameter
        for parameter in parameters
        if any(t is not parameter and _overlap(parameter, t) for t in sharers[private.storage_of(parameter)])
    ]


def _live_buffers() -> Iterator[Any]:
    """The collector tracks neither them, nor running frames, nor a dict or tuple that holds only such."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    held = gc.get_referents(*heap.objects()) + [v for frame in frames for v in [*frame.f_locals.values()]]
    while held:
        yield from (value for value in held if type(value) in _BUFFERS)
        held = gc.get_referents(*(v for v in held if type(v) in (dict, tuple) and not gc.is_tracked(v)))


def _addresses(buffer: Any) -> range:
    items = buffer if isinstance(buffer, numpy.ndarray) else numpy.frombuffer(buffer, numpy.uint8)
    reaches = [(size - 1) * stride for size, stride in zip(items.shape, items.strides, strict=True)]
    first = items.__array_interface__["data"][0] + sum(min(reach, 0) for reach in reaches)
    return range(first, first + sum(map(abs, reaches)) + items.itemsize if items.size else first)


def _sharing_with_arrays(parameters: list[Tensor]) -> list[Tensor]:
    held = [*map(_addresses, {id(buffer): buffer for buffer in _live_buffers()}.values())]

    def is_held(parameter: Tensor) -> bool:
        first, size = parameter.data_ptr(), len(_span(parameter))
        return any(other and other.start < first + size and first < other.stop for other in held)

    return [*filter(is_held, parameters)]


def _borrowing(parameters: list[Tensor]) -> list[Tensor]:
    """Those whose memory PyTorch did not allocate, but for the private mappings of checkpoints."""
    found, mapped = [p for p in parameters if not p.untyped_storage().resizable()], []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines() if found else ():
            span, access, _, _, inode = line.split()[:5]
            if access.endswith(b"p") and int(inode) and not line.endswith(b".npy"):
                mapped.append(range(*(int(end, 16) for end in span.split(b"-"))))
    return [p for p in found if not any(p.data_ptr() in span for span in mapped)]


def _tensor_ids(module: nn.Module) -> list[int]:
    return [id(tensor) for table in private.module_tables(module)[1:] for tensor in table.values()]


def _referred_to_elsewhere(model: nn.Module, parameters: list[Tensor]) -> list[Tensor]:
    """Than by the model and this list. A new object shows how many references the counting adds."""
    places = collections.Counter(key for module in model.modules() for key in _tensor_ids(module))
    *counts, least = [sys.getrefcount(value) for value in [*parameters, object()]]
    return [p for p, count in zip(parameters, counts, strict=True) if count - least > places[id(p)] + 1]


def _in_other_modules(model: nn.Module, parameters: list[Tensor]) -> list[Tensor]:
    own = {*map(id, model.modules())}
    modules = [v for v in heap.objects() if issubclass(type(v), nn.Module) and id(v) not in own]
    held = set[int]()
    for module in modules:
        with contextlib.suppress(AttributeError):  # it is still being built
            held.update(_tensor_ids(module))
    return [parameter for parameter in parameters if id(parameter) in held]


def aliased_parameters(model: nn.Module) -> set[Tensor]:
    """Only what Python holds counts: the graph of an earlier call has views too, but never writes them. Each
    search takes long, so it gets only the parameters that it could find."""
    every: list[Tensor] = [*filter(_has_memory, model.parameters())]
    searches: list[tuple[Any, list[Tensor]]] = [
        (functools.partial(_in_other_modules, model), _referred_to_elsewhere(model, every)),
        (_sharing_with_tensors, [p for p in every if private.storage_users(p) > 1]),
        (_sharing_with_arrays, _borrowing(every)),
    ]
    aliased = {parameter for parameter in every if parameter.is_shared()}  # with other processes
    for search, found in searches:
        if found and (found := search(found)):
            gc.collect()  # the others may be garbage
            aliased.update(search(found))
    return aliased

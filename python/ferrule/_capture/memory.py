"""Which of a trace's tensors share memory in PyTorch, and on what that and their strides depend.

A program lays its tensors out anew. But its results must have PyTorch's strides and share what PyTorch's
share, and a write must reach each view. Whether `reshape` copies depends on strides, and those on the
arguments' strides and on which sizes are 1. Where any of that shows, it becomes a condition of the trace."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ferrule._capture.nodes import Call, Node

# What must be as it was in the trace: the layouts of the arguments with these numbers, or everything.
Needs = frozenset[int]
NOTHING: Needs = frozenset()
EVERYTHING: Needs = frozenset({-1})

# These copy or not, by their operand's strides.
MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_KEEP_DENSITY = {"view", "view_as", "unflatten", "squeeze", "unsqueeze", "detach", "data", *MAY_COPY}
_KEEP_ORDER = {"__getitem__", "narrow", "select", "expand", "expand_as", "split", "chunk", "unbind"}
_ALWAYS_CONTIGUOUS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "embedding",
    "repeat",
}
_ALWAYS_CONTIGUOUS |= {"layer_norm", "softmax", "log_softmax", *MAY_COPY}


@dataclasses.dataclass(eq=False)
class Memory:
    source: Node | None = None  # the argument, weight or state, if it outlives the call
    base: Place = dataclasses.field(init=False)
    writes: int = 0
    needs: Needs = NOTHING  # for it to be shared by the same tensors
    is_reshaped: bool = False  # in place, so that its views cannot be made again


@dataclasses.dataclass(eq=False)
class Place:
    """One tensor."""

    tensor: weakref.ref[Tensor]
    node: Node
    memory: Memory
    needs: Needs  # for its strides to fall from its first dimension to its last, or else to be in `order`
    is_dense: bool
    order: tuple[int, ...]
    view: tuple[Call, int | None] | None = None  # the call that made it, with places in it; and which result
    writes: int = 0  # of its memory, when `node` was its value


def dim_order(tensor: Tensor) -> tuple[int, ...]:
    strides, shape = tensor.stride(), tensor.shape
    return tuple(sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1)))


def has_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """As PyTorch's convolutions judge it, by the strides of sizes of 1 too."""
    least = 1
    for dim in (1, *range(len(sizes) - 1, 1, -1), 0) if len(sizes) in (4, 5) else ():
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * sizes[dim]
    return len(sizes) in (4, 5)


def _is_plain(tensor: Tensor) -> bool:
    """With one channel or pixel, a contiguous tensor may also be channels-last, as convolutions notice."""
    return tensor.is_contiguous() and (
        tensor.ndim < 4
        or (tensor.stride(1) >= tensor.stride(2) and not has_channels_last(tensor.shape, tensor.stride()))
    )


def layout_of(tensor: Tensor) -> Any:
    """What decides the order of a result's dimensions, and whether a reshape copies. None if contiguous."""
    if tensor.ndim < 4 and tensor.is_contiguous():
        return None
    pairs = [*zip(tensor.shape, tensor.stride(), strict=True)]
    if tensor.ndim < 4:  # in an image, the stride of a size of 1 counts too
        pairs = [(size, stride) for size, stride in pairs if size != 1]
    if all(a == b * size for (_, a), (size, b) in itertools.pairwise([*pairs, (1, 1)])):
        return None
    return [(a == 0, a == 1, [(a > b, a == b * size, a > b * size) for size, b in pairs]) for _, a in pairs]


def new_place(tensor: Tensor, node: Node, needs: Needs, source: Node | None = None) -> Place:
    is_plain = _is_plain(tensor)
    place = Place(
        weakref.ref(tensor),
        node,
        Memory(source),
        needs if is_plain else EVERYTHING,
        is_plain,
        dim_order(tensor),
    )
    place.memory.base = place
    return place


def view_place(tensor: Tensor, node: Node, name: str, parent: Place, view: tuple[Call, int | None]) -> Place:
    needs = parent.needs if name in _KEEP_DENSITY or name in _KEEP_ORDER else EVERYTHING
    is_dense = parent.is_dense and name in _KEEP_DENSITY
    return Place(weakref.ref(tensor), node, parent.memory, needs, is_dense, (), view)


def needs_of_result(name: str, operands: Sequence[Place], follows_operands: bool) -> Needs:
    """For a new tensor to be contiguous. `follows_operands`: it is whenever their strides fall."""
    if name in _ALWAYS_CONTIGUOUS or not operands:
        return NOTHING
    return NOTHING.union(*(place.needs for place in operands)) if follows_operands else EVERYTHING


def needs_of_density(place: Place) -> Needs:
    """For it to be contiguous, or not, as it is now."""
    return place.needs if place.is_dense else EVERYTHING

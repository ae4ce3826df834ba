"""Places a recorded call's results: whose memory each has, and what a write reaches."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.memory import (
    EVERYTHING,
    MAY_COPY,
    NOTHING,
    dim_order,
    needs_of_density,
    needs_of_result,
    new_place,
    view_place,
)
from ferrule._capture.nodes import Call, Node, Unfit, Unsupported, leaves, map_leaves
from ferrule._capture.sizes import Polynomial
from ferrule._capture.tracer import Computed, Tracer, storages_of
from ferrule._torch import private
from ferrule._torch.signature import tensors


def _memory_of(tensor: Tensor) -> int:
    return id(tensor.source) if isinstance(tensor, Computed) else private.storage_of(tensor)


def place_results(
    trace: Tracer, name: str, call: Call, result: Any, nodes: Sequence[Node], new: set[Node]
) -> None:
    """Notes whose memory each result has. `call` has the real arguments."""
    given = [value for value in leaves(call[1:]) if isinstance(value, Tensor)]
    operands, storages = [*map(trace.place_of, given)], [*map(_memory_of, given)]
    unsure = NOTHING
    if any(value is torch.channels_last or value is torch.channels_last_3d for value in leaves(call[1:])):
        trace.needs |= EVERYTHING
    if given and (name in MAY_COPY or name in ("to", "type", "float", "half", "bfloat16", "double", "cpu")):
        has_format = any(type(value) is torch.memory_format for value in leaves(call[1:]))
        unsure = EVERYTHING if has_format else needs_of_density(operands[0]) if name in MAY_COPY else NOTHING
        operands[0].memory.needs |= unsure
    view = None
    for index, (tensor, node) in enumerate(zip(tensors(result), nodes, strict=True)):
        place, storage = trace.known_place(tensor), _memory_of(tensor)
        if place and node.kind == "torch" and node in new:  # which may not give its operand at other sizes
            check = trace.torch_node(Call(operator.is_, (node, place.node), {}), (), None, "check")
            check.detail, check.is_effect, node = repr(True), True, place.node
        elif place is None and storage in storages:
            parent = operands[storages.index(storage)]
            if len({p.memory for p, s in zip(operands, storages, strict=True) if s == storage}) > 1:
                raise Unfit(f"{name} is given two tensors that share memory")
            view = view or Call(
                call.function, *map_leaves(functools.partial(_in_view, trace, result), call[1:])
            )
            place = view_place(tensor, node, name, parent, (view, None if tensor is result else index))
        elif place is None:
            # With a size of 1, a tensor may only seem contiguous.
            is_plain = node.kind in ("formula", "cat") or not new or node.kind == "weight"
            is_plain |= not any(type(n) is Polynomial and trace.sizes.example(n) == 1 for n in node.dims)
            needs = needs_of_result(name, operands, is_plain and name != "scaled_dot_product_attention")
            place = new_place(tensor, node, needs)
            place.memory.needs = unsure
            if node in new and node.call and name not in MAY_COPY and not unsure:
                trace.allocated.add(node)
        trace.remember(tensor, node, place)


def _in_view(trace: Tracer, result: Any, value: Any) -> Any:
    is_parent = isinstance(value, Tensor) and private.storage_of(value) in storages_of(tensors(result))
    return trace.place_of(value) if is_parent else trace.symbolic(value)


def place_write(trace: Tracer, tensor: Tensor, value: Node, is_reshaped: bool = False) -> None:
    """If it is a plain view, its base gets a new value too. Any other alias can no longer be read."""
    place = trace.place_of(tensor)
    memory, before = place.memory, place.node
    base = memory.base
    trace.needs |= memory.needs
    is_current = base.writes == memory.writes
    memory.writes += 1
    trace.remember(tensor, value)
    if is_reshaped:
        memory.is_reshaped, place.needs, place.is_dense, place.order = (
            True,
            EVERYTHING,
            False,
            dim_order(tensor),
        )
    elif base is not place and is_current and not memory.is_reshaped:
        with contextlib.suppress(Unsupported):
            base.node, base.writes = trace.graph.overwrite(base.node, before, value), memory.writes

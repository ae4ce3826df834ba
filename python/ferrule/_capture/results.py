"""How a run makes a call's results: each allocation once, and the views of it as the call made them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.memory import EVERYTHING, Place, dim_order, layout_of
from ferrule._capture.nodes import Call, Node, Unfit, map_leaves
from ferrule._capture.record import Base
from ferrule._capture.sizes import Polynomial
from ferrule._capture.tracer import Tracer


class Results:
    def __init__(self, trace: Tracer, tensors: Sequence[Tensor], only_values: bool) -> None:
        self.trace = trace
        self.bases: list[Base] = []
        self.views: list[Node] = []
        self._made: dict[Any, Node] = {}
        self.nodes = [
            self._new_base(trace.graph.fresh(trace.node_of(t)))
            if only_values
            else self._of_place(trace.place_of(t))
            for t in tensors
        ]

    def _new_base(self, node: Node, order: tuple[int, ...] | None = None) -> Node:
        self.bases.append(Base(Node("input", (), None), node, order))
        return self.bases[-1].slot

    def _view(self, call: Call) -> Node:
        self.views.append(node := Node("torch", (), None))
        node.call = call
        return node

    def _argument(self, value: Any) -> Any:
        return (
            self._of_place(value)
            if type(value) is Place
            else self._new_base(value)
            if type(value) is Node
            else value
        )

    def _of_place(self, place: Place) -> Node:
        if place in self._made:
            return self._made[place]
        memory = place.memory
        self.trace.needs |= memory.needs
        if place.view:
            if memory.is_reshaped:
                raise Unfit("it returns a view of a tensor that it has reshaped in place")
            call, index = place.view
            if id(call) not in self._made:
                self._made[id(call)] = self._view(Call(call.function, *map_leaves(self._argument, call[1:])))
            node = self._made[id(call)]
            node = node if index is None else self._view(Call(operator.getitem, (node, index), {}))
        elif memory.source:
            node = self._new_base(memory.source)
        else:
            self.trace.needs |= place.needs
            order = place.order if place.needs >= EVERYTHING else tuple(sorted(place.order))
            node = self._new_base(self.trace.value_of(place), order)
        self._made[place] = node
        return node


def pin_layouts(trace: Tracer, arguments: Sequence[Tensor]) -> dict[int, Any]:
    """Makes conditions of what the trace's strides depend on. Gives the arguments' layouts that matter."""
    if not (trace.needs >= EVERYTHING or trace.may_catch):
        return {index: layout_of(arguments[index]) for index in sorted(trace.needs)}
    graph, sizes = trace.graph, trace.sizes
    for size in dict.fromkeys(size for node in graph.nodes for size in graph.dims(node)):
        if type(size) is Polynomial and not sizes.equal(size, 1):
            sizes.equal(size, 0)
    for node in graph.nodes:
        if node.kind == "view" and node.detail[0] == "narrow" and node.root().kind != "state":
            _, dim, _, step = node.detail
            sizes.equal(node.operands[0].dims[dim], node.dims[dim] * step)
    return {index: layout_of(tensor) for index, tensor in enumerate(arguments)}


def laid_out(order: tuple[int, ...], is_own: bool, tensor: Tensor) -> Tensor:
    """In memory of its own, with its dimensions in this order."""
    if is_own and tensor.permute(order).is_contiguous() and dim_order(tensor) == order:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

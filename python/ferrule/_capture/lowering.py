"""Turns the nodes that run in C into steps over buffers."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule._capture.fusion import (
    PANEL,
    Convolution,
    Formula,
    Fusion,
    Projection,
    channels_first,
    channels_last,
    layer_of,
)
from ferrule._capture.layout import Buffer, Layout, dense_strides
from ferrule._capture.nodes import Node, map_leaves
from ferrule._capture.sizes import Polynomial, Size, Sizes
from ferrule._runtime import abi
from ferrule._torch.operator import Operator
from ferrule._torch.registry import builtin


class Step(NamedTuple):
    op: Operator
    arguments: Sequence[Any]
    results: Sequence[Layout]


class Check(NamedTuple):
    step: int  # before which it is made
    x: Layout
    value: int
    text: str


def _permuted(x: Layout, order: Sequence[int]) -> Layout:
    return x.permute(tuple(x.dims[d] for d in order), order)


def _has_channels_last(x: Layout) -> bool:
    return len(x.dims) in (3, 4) and x.strides[1] == 1 != x.strides[-1] and x.dims[1] != 1


class Lowering:
    """`inputs` are the nodes that each run is given, and `weights` those that the program holds."""

    def __init__(self, sizes: Sizes, nodes: Sequence[Node], exported: Sequence[Node]) -> None:
        self.sizes, self.fusion = sizes, Fusion(nodes, exported)
        self.steps: list[Step] = []
        self.checks: list[Check] = []
        self.inputs: list[Node] = []
        self.weights: list[Node] = []
        self.layouts: dict[Node, Layout] = {}
        self.written: dict[tuple[Node, int], Layout] = {}
        for node in nodes:
            if node in self.fusion.projections:
                self._project(node, self.fusion.projections[node])
            elif node in self.fusion.convolutions:
                self._convolve(node, self.fusion.convolutions[node])
            elif node not in self.fusion.absorbed and not self._awaits_its_place(node):
                self._lower(node)
        self.results = [self._export(node) for node in exported]

    def layout(self, node: Node) -> Layout:
        if node not in self.layouts:
            is_weight = node.kind == "weight"
            (self.weights if is_weight else self.inputs).append(node)
            strides = (
                node.detail.stride()
                if is_weight
                else dense_strides(node.dims, node.detail if node.kind == "state" else None)
            )
            self.layouts[node] = Layout.of_new(
                "weight" if is_weight else "input", node.dtype, node.dims, strides
            )
        return self.layouts[node]

    def intermediates(self) -> list[Buffer]:
        """In the order of their first steps."""
        values = (value for step in self.steps for value in (*step.arguments, *step.results))
        items = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
        return [*{x.buffer: None for x in items if type(x) is Layout and x.buffer.role == "intermediate"}]

    def _step(self, op: Operator, arguments: Sequence[Any], results: Sequence[Layout] = ()) -> None:
        self.steps.append(Step(op, arguments, results))

    def _copy(self, x: Layout) -> Layout:
        copy = Layout.of_new("intermediate", x.dtype, x.dims)
        self._step(builtin("assign_"), [copy, x])
        return copy

    def _laid_out(self, x: Layout, layout: int = abi.CONTIGUOUS) -> Layout:
        if layout == abi.DENSE_LAST:
            return x if not x.dims or x.strides[-1] == 1 or x.dims[-1] == 1 else self._copy(x)
        return x if layout != abi.CONTIGUOUS or x.is_contiguous() else self._copy(x)

    def _reshape(self, x: Layout, dims: Sequence[Size]) -> Layout:
        shown = x.reshape(tuple(dims)) or self._copy(x).reshape(tuple(dims))
        assert shown
        return shown

    def _export(self, node: Node) -> Layout:
        x = self.layout(node)
        x = x if x.buffer.role == "intermediate" and x.is_whole() else self._copy(x)
        x.buffer.role, x.buffer.whole = "result", x._replace(strides=dense_strides(x.dims))
        return x

    def _is_movement(self, node: Node | None) -> bool:
        """Whether it only reorders the dimensions of something that has no other use."""
        return (
            node is not None
            and node.kind == "view"
            and node.detail[0] == "permute"
            and len(self.fusion.users[node.operands[0]]) == 1
        )

    def _awaits_its_place(self, node: Node) -> bool:
        """A formula or a join that is only copied somewhere is computed there."""
        source = node
        while self._is_movement(source) and source in self.fusion.own:
            source = source.operands[0]
        if source not in self.fusion.own or not (source.kind == "cat" or source in self.fusion.formulas):
            return False
        while len(users := self.fusion.users[node]) == 1 and users[0] and self._is_movement(users[0]):
            node = users[0]
        return (
            len(users) == 1
            and users[0] is not None
            and (users[0].kind == "cat" or (users[0].kind == "assign" and users[0].operands[1] is node))
        )

    def _write(self, node: Node, place: Layout) -> None:
        if node in self.layouts or node not in self.fusion.own:
            self._step(builtin("assign_"), [place, self.layout(node)])
        elif node.kind == "view":
            order = node.detail[1]
            self._write(
                node.operands[0],
                place.permute(node.operands[0].dims, [order.index(d) for d in range(len(order))]),
            )
        elif node.kind == "cat":
            start: Size = 0
            for part in node.operands:
                self._write(part, place.narrow(part.dims, node.detail, start))
                start = start + part.dims[node.detail]
        else:
            self._evaluate(self.fusion.formulas[node], place)

    def _evaluate(self, formula: Formula, place: Layout) -> None:
        inputs, place = formula.inputs(), place if place.dims else self._reshape(place, [1])
        width = None if formula.width in (None, place.dims[-1]) else formula.width
        layouts = [*map(self.layout, inputs)]
        if formula.width is None and _has_channels_last(place):  # a formula goes along the last dimension
            order = channels_last(len(place.dims))
            place, *layouts = (_permuted(x.expand(place.dims), order) for x in (place, *layouts))
        self._step(builtin("evaluate_"), [place, layouts, formula.text(inputs), width])

    def _follows_channels_last(self, node: Node) -> bool:
        """Whether it has them so, or is made from something of its size that has."""
        if node in self.layouts or node not in self.fusion.own:
            return node in self.layouts and _has_channels_last(self.layouts[node])
        if formula := self.fusion.formulas.get(node):
            inputs = [x for x in formula.inputs() if x.dims == node.dims and formula.width is None]
        else:
            inputs = [*node.operands] if node.kind == "cat" else []
        return any(map(self._follows_channels_last, inputs))

    def _new_place(self, node: Node) -> Layout:
        if not self._follows_channels_last(node):
            return Layout.of_new("intermediate", node.dtype, node.dims)
        dims = tuple(node.dims[d] for d in channels_last(len(node.dims)))
        return _permuted(Layout.of_new("intermediate", node.dtype, dims), channels_first(len(dims)))

    def _simplified(self, value: Any) -> Any:
        return self.sizes.simplify(value) if type(value) is Polynomial else value

    def _lower(self, node: Node) -> None:
        if node.kind == "view":
            x, (method, *arguments) = self.layout(node.operands[0]), map_leaves(self._simplified, node.detail)
            self.layouts[node] = (
                self._reshape(x, node.dims)
                if method == "reshape"
                else getattr(x, method)(node.dims, *arguments)
            )
        elif node.kind == "assign":
            self._write(node.operands[1], self.layout(node.operands[0]))
        elif node.kind == "step":
            self._call(node)
        elif node.kind == "check":
            # An image is given to others, so it names no folder of the machine that made it.
            text = f"the value that {os.path.basename(node.line)} reads is {node.detail}"
            value = int(ast.literal_eval(node.detail))
            self.checks.append(Check(len(self.steps), self.layout(node.operands[0]), value, text))
        elif node.kind == "result":
            self.layouts[node] = self.written[node.operands[0], node.detail]
        else:
            place = self._new_place(node)
            self._write(node, place)
            self.layouts[node] = place

    def _is_spent(self, node: Node) -> bool:
        """Whether nothing else will read its memory."""
        while len(self.fusion.users[node]) == 1 and node.kind == "view" and node in self.fusion.own:
            node = node.operands[0]
        return (
            len(self.fusion.users[node]) == 1
            and self.layouts[node].buffer.role == "intermediate"
            and self.layouts[node].is_whole()
        )

    def _call(self, call: Node, **changes: Any) -> None:
        """`changes` are arguments that are lowered already."""
        op, values = call.detail
        arguments = []
        for index, (param, value) in enumerate(zip(op.definition.signature.arguments, values, strict=True)):

            def lowered(item: Any, layout: int = param.layout) -> Any:
                return (
                    self._laid_out(self.layout(item), layout)
                    if type(item) is Node
                    else self._simplified(item)
                )

            if param.name in changes:
                arguments.append(changes[param.name])
            elif param.written and call.is_effect:
                arguments.append(self.layout(value))
            elif param.written and value is not None:
                x = self.layout(value)
                x = self.written[call, -1 - index] = (
                    x if x.is_contiguous() and self._is_spent(value) else self._copy(x)
                )
                arguments.append(x)
            else:
                arguments.append(map_leaves(lowered, value))
        # Even a result that nothing reads has a place, so that the step can be bound.
        places = [
            Layout.of_new("intermediate", dtype, self.sizes.dims(tuple(dims))) for dims, dtype in call.forms
        ]
        self.written |= {(call, index): place for index, place in enumerate(places)}
        self._step(op, arguments, places)

    def _vectors(self, nodes: Sequence[Node], width: Size) -> list[Layout]:
        return [self._laid_out(self._reshape(self.layout(x), [width])) for x in nodes]

    def _convolve(self, node: Node, c: Convolution) -> None:
        rank = len(node.dims)
        dims = tuple(node.dims[d] for d in channels_last(rank))
        residuals = [self._laid_out(_permuted(self.layout(x), channels_last(rank))) for x in c.residuals]
        self._call(
            c.call,
            epilogue=c.epilogue.text([c.product, *c.vectors, *c.residuals]),
            vectors=self._vectors(c.vectors, node.dims[1]),
            residuals=[self._reshape(x, self.sizes.dims(c.call.forms[0][0])) for x in residuals],
        )
        self.layouts[node] = _permuted(self._reshape(self.written[c.call, 0], dims), channels_first(rank))

    def _matrix(self, product: Node) -> list[Any]:
        """The weight, width and bias of a linear layer's result, or of a half of one."""
        layer = layer_of(product)
        weight, width, bias = (
            self.layout(layer.weight),
            layer.out_features,
            layer.bias and self.layout(layer.bias),
        )
        if product.kind == "view":
            start, width = map(self.sizes.example, (product.detail[2], product.dims[-1]))
            weight = weight.narrow((width // PANEL, *weight.dims[1:]), 0, start // PANEL)
            bias = bias and bias.narrow((width,), 0, start)
        return [weight, width, bias]

    def _project(self, node: Node, p: Projection) -> None:
        first = layer_of(p.products[0])
        widths = [self.sizes.example(product.dims[-1]) for product in p.products]
        matrices = [part for product in p.products for part in self._matrix(product)] + [None, 0, None] * (
            3 - len(widths)
        )
        out = Layout.of_new(
            "intermediate", node.dtype, (*node.dims[:-1], widths[0] if p.epilogue else sum(widths))
        )
        arguments = [
            self._laid_out(self.layout(p.x)),
            *matrices,
            bool(p.epilogue) and len(widths) == 2,
            p.prologue.text([p.x, *p.input_vectors]) if p.prologue else "x0",
            self._vectors(p.input_vectors, p.x.dims[-1]),
            p.epilogue.text([*p.products, *p.output_vectors, *p.residuals]) if p.epilogue else "x0",
            self._vectors(p.output_vectors, node.dims[-1]),
            [self._laid_out(self.layout(x)) for x in p.residuals],
            node.dtype,
            first.format,
            first.input_scales and self.layout(first.input_scales),
        ]
        self._step(builtin("project"), arguments, [out])
        self.layouts[node] = out
        for index, product in enumerate(() if p.epilogue else p.products):
            self.layouts[product] = out.narrow(product.dims, len(product.dims) - 1, sum(widths[:index]))

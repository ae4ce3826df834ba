"""Joins formulas into larger ones, and those to the products beside them. None of it changes a meaning."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ferrule._capture.nodes import FLOATS, ROW_FUNCTIONS, Node
from ferrule._capture.sizes import Size
from ferrule._torch.registry import builtin

# Within evaluate_'s limits.
_MOST_NODES, _MOST_INPUTS = 30, 13
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_CHEAP = {"cast", "add", "sub", "mul", "neg"}
# An operand's rounding can change their result entirely.
_SENSITIVE = {"gt", "ge", "eq", "floor", "sin", "cos"}
PANEL = 16


@dataclasses.dataclass(eq=False)
class Formula:
    nodes: list[Node]  # the result comes first
    width: Size | None = None  # of the rows that it looks along
    most_inputs: int = 0
    convolution: Node | None = None  # the one whose epilogue it may become

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        return list(
            {o: None for node in self.nodes[::-1] for o in node.operands if type(o) is Node and o not in own}
        )

    def take(self, node: Node) -> bool:
        more = sum(type(operand) is Node for operand in node.operands) - bool(self.nodes)
        if self.nodes:
            if len(self.nodes) == _MOST_NODES or self.most_inputs + more > _MOST_INPUTS:
                return False
            # What is smaller than the result would be computed again for each row.
            if node.detail not in _CHEAP and node.dims[:-1] != self.root.dims[:-1]:
                return False
        if node.detail in ROW_FUNCTIONS:
            width, last = node.operands[0].dims[-1], (self.nodes[0] if self.nodes else node).dims[-1]
            if self.width not in (None, width) or last not in (1, width):
                return False
            self.width = width
        self.nodes.append(node)
        self.most_inputs += more
        return True

    def _rounded(self) -> set[Node]:
        """The 16-bit values that must be rounded as PyTorch rounds them. The rest stay in float32."""
        found: set[Node] = set()
        for node in self.nodes:
            if node.detail in _SENSITIVE or node in found:
                found.update(o for o in node.operands if type(o) is Node)
        return {
            n for n in found if n.dtype in FLOATS[1:] and not (n.kind == "formula" and n.detail == "cast")
        }

    def text(self, inputs: Sequence[Node]) -> str:
        written: dict[Any, tuple[str, int]] = {node: (f"x{i}", 3) for i, node in enumerate(inputs)}
        uses = collections.Counter(o for node in self.nodes for o in node.operands if type(o) is Node)
        lines: list[str] = []
        rounded = self._rounded()

        def term(operand: Any, tightness: int = 0) -> str:
            text, own = written[operand] if type(operand) is Node else (_number(operand), 3)
            return text if own >= tightness else f"({text})"

        def finish(node: Node) -> None:
            if node in rounded:
                written[node] = f"{_dtype_name(node)}({term(node)})", 3
            if uses[node] > 1 and not written[node][0].isalnum():
                lines.append(f"t{len(lines)} = {written[node][0]}; ")
                written[node] = f"t{len(lines) - 1}", 3

        for node in inputs:  # an epilogue's are not yet rounded
            finish(node)
        for node in self.nodes[::-1]:
            name, operands = node.detail, node.operands
            if name in _INFIX:
                sign, tightness = _INFIX[name]
                written[node] = (
                    f"{term(operands[0], tightness)} {sign} {term(operands[1], tightness + 1)}",
                    tightness,
                )
            elif name == "cast" and (node is self.root or node.dtype not in FLOATS[1:]):
                written[node] = term(operands[0], 3), 3
            else:
                name = _dtype_name(node) if name == "cast" else name
                written[node] = f"{name}({', '.join(map(term, operands))})", 3
            finish(node)
        return "".join(lines) + term(self.root)


def _dtype_name(node: Node) -> str:
    return str(node.dtype).removeprefix("torch.")


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0") if not math.isnan(value) else "nan"


@dataclasses.dataclass(eq=False)
class Projection:
    """The results of linear layers with one input, or an epilogue's result."""

    x: Node
    products: list[Node]  # results of `linear`, or the two halves of one
    epilogue: Formula | None = None
    output_vectors: Sequence[Node] = ()
    residuals: Sequence[Node] = ()
    prologue: Formula | None = None
    input_vectors: Sequence[Node] = ()


@dataclasses.dataclass(eq=False)
class Convolution:
    call: Node
    product: Node  # its result, with channels first
    epilogue: Formula
    vectors: Sequence[Node]
    residuals: Sequence[Node]


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _arguments_of(step: Node) -> dict[str, Any]:
    op, values = step.detail
    return {p.name: value for p, value in zip(op.definition.signature.arguments, values, strict=True)}


def _convolution_under(product: Node) -> list[Node]:
    """The views, the result and the call, if it is a plain convolution's result with channels first."""
    rank = len(product.dims)
    if product.kind != "view" or rank not in (3, 4) or product.detail != ("permute", channels_first(rank)):
        return []
    chain = [product, last := product.operands[0]]
    if rank == 3 and last.kind == "view" and last.detail == ("reshape",):
        chain.append(last.operands[0])
    result = chain[-1]
    if result.kind != "result" or (result.dims[0], result.dims[-1]) != (last.dims[0], last.dims[-1]):
        return []
    step = result.operands[0]
    if step.detail[0] not in (builtin("convolution"), builtin("depthwise_convolution")):
        return []
    given = _arguments_of(step)
    is_plain = given["epilogue"] == "x0" and not given["vectors"] and not given.get("residuals")
    return [*chain, step] if is_plain else []


class Linear(NamedTuple):
    """By the names of the operators' arguments."""

    x: Node
    weight: Node
    out_features: int
    bias: Node | None = None
    format: str | None = None
    input_scales: Node | None = None

    @property
    def kind(self) -> tuple[Any, ...]:
        """Layers of one kind can share a step."""
        return self.x, self.weight.dtype, self.format, self.input_scales


def linear_of(product: Node) -> Linear | None:
    """The plain linear layer that gives this node."""
    if product.kind != "result":
        return None
    step = product.operands[0]
    if step.detail[0] not in (builtin("linear"), builtin("quantized_linear")):
        return None
    given = _arguments_of(step)
    if given.get("norm_weight") is not None or given.get("residual") is not None:
        return None
    layer = Linear(**{name: given[name] for name in Linear._fields if name in given})
    held = layer.weight, layer.bias, layer.input_scales
    return (
        layer
        if layer.out_features > 0 and all(node is None or node.kind == "weight" for node in held)
        else None
    )


def layer_of(product: Node) -> Linear:
    """The same for a projection's product, which may be a half of the layer's result."""
    layer = linear_of(product.operands[0] if product.kind == "view" else product)
    assert layer
    return layer


def _are_vectors(nodes: Sequence[Node], width: Size, ones: int = 0) -> bool:
    """`ones` dimensions follow the one that has the width."""
    return len({node.dtype for node in nodes}) <= 1 and all(
        node.dtype in FLOATS
        and node.dims[-1 - ones :] == (width, *[1] * ones)
        and all(size == 1 for size in node.dims[: -1 - ones])
        for node in nodes
    )


class Fusion:
    """Its formulas and products are by the node at which each runs. They make the nodes in `absorbed`."""

    def __init__(self, nodes: Sequence[Node], exported: Collection[Node]) -> None:
        self.users: dict[Node, list[Node | None]] = collections.defaultdict(
            list, {node: [None] for node in exported}
        )
        for node in nodes:
            for operand in node.operands:
                if type(operand) is Node:
                    self.users[operand].append(node)
        self.own = set(nodes)
        self.formulas: dict[Node, Formula] = {}
        self.projections: dict[Node, Projection] = {}
        self.convolutions: dict[Node, Convolution] = {}
        self.absorbed: set[Node] = set()
        self.formula_of: dict[Node | None, Formula] = {}
        self._join_formulas(nodes)
        self._join_convolutions()
        self._join_epilogues()
        self._join_siblings(nodes)
        self._join_prologues()

    def _only_user(self, node: Node) -> Formula | None:
        formulas = {self.formula_of.get(user) for user in self.users[node]}
        return formulas.pop() if len(formulas) == 1 else None

    def _convolutions_of(self, nodes: Sequence[Node]) -> dict[Node, Node]:
        """For each formula, the latest convolution that it is made from, if only formulas lie between."""
        found: dict[Node, tuple[int, Node]] = {}
        for index, node in enumerate(nodes):
            chain = _convolution_under(node)
            if chain and self.own.issuperset(chain) and all(len(self.users[x]) == 1 for x in chain[1:]):
                found[node] = index, node
            elif node.kind == "formula" and found:
                own = [x for x in node.operands if type(x) is Node and x in found]
                if own := [x for x in own if all(user and user.kind == "formula" for user in self.users[x])]:
                    found[node] = max(map(found.__getitem__, own))
        return {node: product for node, (_, product) in found.items()}

    def _join_formulas(self, nodes: Sequence[Node]) -> None:
        convolutions = self._convolutions_of(nodes)
        for node in reversed(nodes):
            if node.kind == "formula":
                formula, own = self._only_user(node), convolutions.get(node)
                # What follows another convolution is that one's epilogue.
                if formula and own in (None, formula.convolution) and formula.take(node):
                    self.absorbed.add(node)
                else:
                    formula = self.formulas[node] = Formula([], convolution=own)
                    formula.take(node)
                self.formula_of[node] = formula

    def _join_convolutions(self) -> None:
        for root, formula in list(self.formulas.items()):
            product = formula.convolution
            if not product or self._only_user(product) is not formula or product.dims != root.dims:
                continue
            chain, others = _convolution_under(product), [x for x in formula.inputs() if x is not product]
            vectors = [x for x in others if _are_vectors([x], root.dims[1], len(root.dims) - 2)]
            residuals = [x for x in others if x not in vectors]
            if (
                formula.width is None
                and root.dtype == product.dtype
                and all(len({x.dtype for x in some}) <= 1 for some in (vectors, residuals))
                and all(x.dims == root.dims and x.dtype in FLOATS for x in residuals)
                and (not residuals or chain[-1].detail[0] is builtin("convolution"))
            ):
                self.convolutions[root] = Convolution(
                    chain[-1], product, self.formulas.pop(root), vectors, residuals
                )
                self.absorbed.update(chain)

    def _products_in(self, formula: Formula) -> tuple[list[Node], list[Node]]:
        """One product that only this formula uses, or two that gate each other; and their whole results."""
        own = [
            x
            for x in formula.inputs()
            if x in self.own and x.dims == formula.root.dims and self._only_user(x) is formula
        ]
        whole = [x for x in own if linear_of(x)]
        if whole:
            kind = layer_of(whole[-1]).kind
            whole = [x for x in whole if layer_of(x).kind == kind][-2:]
            return whole, whole
        width = formula.root.dims[-1] if formula.root.dims else 0
        for x in own:
            source = x.operands[0] if x.kind == "view" else x
            if (
                source in self.own
                and linear_of(source)
                and type(width) is int
                and width % PANEL == 0
                and source.dims[-1] == 2 * width
            ):
                halves = [
                    h
                    for start in (0, width)
                    for h in own
                    if h.operands == (source,) and h.detail == ("narrow", len(x.dims) - 1, start, 1)
                ]
                if len(halves) == len(self.users[source]) == 2:
                    return halves, [source]
        return [], []

    def _join_epilogues(self) -> None:
        for root, formula in list(self.formulas.items()):
            products, results = (
                self._products_in(formula) if formula.width is None and root.dtype in FLOATS else ([], [])
            )
            others = [x for x in formula.inputs() if x not in products] if products else []
            residuals = [x for x in others if x.dims == root.dims and x.dtype in FLOATS]
            vectors = [x for x in others if x not in residuals]
            if products and _are_vectors(vectors, root.dims[-1]) and len({x.dtype for x in residuals}) <= 1:
                x = layer_of(results[0]).x
                self.projections[root] = Projection(x, products, self.formulas.pop(root), vectors, residuals)
                self.absorbed |= {*products, *results, *(result.operands[0] for result in results)}

    def _join_siblings(self, nodes: Sequence[Node]) -> None:
        growing: dict[tuple[Any, ...], Projection] = {}
        for node in nodes:
            layer = linear_of(node) if node not in self.absorbed and node.kind == "result" else None
            if layer:
                self.absorbed.add(node.operands[0])
                projection = growing.get(layer.kind)
                if projection and len(projection.products) < 3:
                    projection.products.append(node)
                    self.absorbed.add(node)
                else:
                    growing[layer.kind] = self.projections[node] = Projection(layer.x, [node])

    def _join_prologues(self) -> None:
        for projection in self.projections.values():
            x, formula = projection.x, self.formulas.get(projection.x)
            steps = {(p.operands[0] if p.kind == "view" else p).operands[0] for p in projection.products}
            if formula and steps.issuperset(self.users[x]) and formula.width in (None, x.dims[-1]):
                rows = [node for node in formula.inputs() if node.dims == x.dims and node.dtype in FLOATS][:1]
                vectors = [node for node in formula.inputs() if node not in rows]
                if rows and _are_vectors(vectors, x.dims[-1]):
                    projection.x, projection.prologue, projection.input_vectors = (
                        rows[0],
                        self.formulas.pop(x),
                        vectors,
                    )
                    self.absorbed.add(x)

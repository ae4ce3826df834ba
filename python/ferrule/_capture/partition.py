"""Divides a graph between C and PyTorch, into as few segments as its order allows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ferrule._capture.nodes import Node, leaves
from ferrule._capture.record import Trace
from ferrule._capture.sizes import Polynomial

_IN_C = {"view", "formula", "cat", "step", "result", "assign"}
GIVEN = {"input", "state", "weight"}


class Segment(NamedTuple):
    in_c: bool
    nodes: list[Node]
    exported: list[Node]  # those that something after it reads


def called_with(action: Any) -> Iterator[Node]:
    return (value for value in leaves(action.call[1:]) if type(value) is Node)


def function_name(action: Any) -> str:
    """Of a node, or of anything else that has a call."""
    function = action.call.function
    while isinstance(function, functools.partial):
        function = function.args[0]
    return str(getattr(function, "__name__", getattr(function, "name", function))).strip("_")


def _operands(node: Node) -> Iterator[Node]:
    return (value for value in node.operands if type(value) is Node)


def _places(trace: Trace, checks_in_c: bool) -> dict[Node, bool]:
    """For each node that a run needs, whether it is in C."""
    results = set(trace.record.values)
    for_torch: set[Node] = set()  # what PyTorch's nodes read
    for_c: set[Node] = set()
    in_c: dict[Node, bool] = {}
    for node in reversed(trace.graph.nodes):
        if node.kind in GIVEN or not (
            node.is_effect or node in for_c or node in for_torch or node in results
        ):
            continue
        # What PyTorch needs before the first program, it makes itself. So it does a view that only it reads.
        is_early = not node.is_late and node in for_torch
        is_only_torchs = node.kind == "view" and node in for_torch and node not in for_c
        has_rule = node.kind in _IN_C or (checks_in_c and node.kind == "check" and bool(node.operands))
        in_c[node] = has_rule and not (node.call and (is_early or is_only_torchs))
        (for_c if in_c[node] else for_torch).update(_operands(node) if in_c[node] else called_with(node))
    return in_c


def _checks_first(nodes: list[Node]) -> list[Node]:
    """So that a call which takes the other branch has done no real work."""
    checks = itertools.takewhile(lambda node: not node.is_late, (n for n in nodes if n.kind == "check"))
    needed = set(checks)
    for node in reversed(nodes):
        if node in needed:
            needed.update(_operands(node))
    return sorted(nodes, key=lambda node: node not in needed)


def partition(trace: Trace) -> list[Segment]:
    graph, results, guessed = trace.graph, trace.record.values, trace.guessed
    in_c = _places(trace, True)
    if in_c and all(in_c.values()):
        nodes = _checks_first([node for node in graph.nodes if node in in_c])
        return [Segment(True, nodes, [node for node in nodes if node in results])]
    in_c = _places(trace, False)  # a check must come before each call of PyTorch's that it protects
    live = [node for node in graph.nodes if node in in_c]
    first: dict[Node, None] = {}
    unbound = math.inf  # the first stage whose symbols come after a program
    for node in live:
        if in_c[node]:
            continue
        assert node.call
        sizes = [size for size in leaves((node.call.args, node.call.kwargs)) if type(size) is Polynomial]
        is_ready = all(graph.sizes.stage(size) < unbound for size in (*sizes, *guessed.get(node, ())))
        if is_ready and not node.is_late and all(x in first or x.kind in GIVEN for x in called_with(node)):
            first[node] = None
        else:
            unbound = min(
                [unbound, *(graph.sizes.stage(n) for n in guessed.get(node, ()) if type(n) is Polynomial)]
            )
    runs = [(False, list(first))] if first else []
    runs += [
        (where, list(nodes))
        for where, nodes in itertools.groupby((n for n in live if n not in first), in_c.__getitem__)
    ]
    segments, needed = [], set(results)
    for where, nodes in reversed(runs):
        segments.append(Segment(where, nodes, [node for node in nodes if node in needed]))
        needed.update(x for node in nodes for x in (_operands(node) if where else called_with(node)))
    return segments[::-1]

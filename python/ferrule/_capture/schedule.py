"""What each run of a trace does, in order: its programs, and the calls that are left to PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ferrule._capture.lowering import Lowering
from ferrule._capture.nodes import Call, Node
from ferrule._capture.partition import GIVEN, Segment, called_with
from ferrule._capture.program import Parts, assemble
from ferrule._capture.record import STATE, Record, Trace
from ferrule._capture.sizes import Dims
from ferrule._capture.stand_ins import in_place, on_a_copy


class RunProgram(NamedTuple):
    parts: Parts
    outputs: list[Node]


class CallTorch(NamedTuple):
    node: Node
    call: Call
    guessed: Dims | None = None  # its sizes, if each run must bind and check them


class Forget(NamedTuple):
    nodes: list[Node]


class Schedule(NamedTuple):
    """Unlike a trace, it needs no graph, and so can be stored."""

    record: Record
    actions: list[RunProgram | CallTorch | Forget]
    views: list[CallTorch]  # of the bases
    own: set[Node]  # the values that have memory of their own
    weights: list[Tensor]  # all that the call read, but for its constants


def _read_by(action: Segment | Node) -> list[Node]:
    if isinstance(action, Node):
        return [*called_with(action)]
    return [x for node in action.nodes for x in node.operands if type(x) is Node]


def _call_of(node: Node, may_write: bool = False) -> Call:
    assert node.call
    function = node.call.function
    if may_write and isinstance(function, functools.partial) and function.func is on_a_copy:
        return node.call._replace(function=functools.partial(in_place, *function.args))
    return node.call


def schedule(trace: Trace, segments: Sequence[Segment]) -> Schedule:
    """A program that comes first checks those conditions that it can. A value is dropped once it is spent."""
    record, sizes = trace.record, trace.graph.sizes
    parts = [part for segment in segments for part in ([segment] if segment.in_c else segment.nodes)]
    reads = [*map(_read_by, parts)]
    last = {node: index for index, nodes in enumerate(reads) for node in nodes}
    last |= dict.fromkeys(record.values, len(parts))
    actions: list[RunProgram | CallTorch | Forget] = []
    unshared: set[Node] = set()  # values that nothing else shows
    for index, (part, read) in enumerate(zip(parts, reads, strict=True)):
        if isinstance(part, Segment):
            lowering = Lowering(sizes, part.nodes, part.exported)
            conditions = [c for c in sizes.conditions if index == 0 and sizes.stage(c[0]) <= STATE]
            actions.append(RunProgram(assemble(lowering, conditions), part.exported))
            unshared.update(part.exported)
            read = lowering.inputs
        else:
            may_write = (
                bool(read) and read[0] in unshared and last[read[0]] == index and read[0] not in read[1:]
            )
            actions.append(CallTorch(part, _call_of(part, may_write), trace.guessed.get(part)))
            if part in trace.allocated:
                unshared.add(part)
            elif part.kind != "check":
                unshared.difference_update(read)
        spent = [node for node in read if last[node] == index and node.kind not in GIVEN]
        if spent and index + 1 < len(parts):
            actions.append(Forget(spent))
    own = {node for segment in segments if segment.in_c for node in segment.exported} | trace.allocated
    return Schedule(
        record,
        actions,
        [CallTorch(node, _call_of(node)) for node in trace.views],
        own.intersection(record.values),
        [n.detail for n in trace.graph.nodes if n.kind == "weight" and n not in trace.graph.folded],
    )

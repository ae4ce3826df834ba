"""Traces calls into one image that needs no PyTorch. A function gets a program for each way through it."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ferrule._capture import verification
from ferrule._capture.arguments import Arguments
from ferrule._capture.assembler import Assembler, Source
from ferrule._capture.attempt import Attempt
from ferrule._capture.captured import without_collections
from ferrule._capture.guard import Guard
from ferrule._capture.image import NUMBERS, ROLES, Image
from ferrule._capture.lowering import Lowering
from ferrule._capture.nodes import Abandon, Node, Unfit, Unsupported
from ferrule._capture.partition import Segment, function_name, partition
from ferrule._capture.record import ARGUMENTS, Record, Trace
from ferrule._capture.replay import Replay
from ferrule._capture.schedule import schedule
from ferrule._capture.sizes import Polynomial, Size, holds, number_of, product, terms_of
from ferrule._capture.traced_int import make_plain
from ferrule._torch.operator import Operator


class NotExportable(ValueError):
    pass


class Disagreement(NotExportable):
    """Two results differ for these values. With coarse roundings, they may agree for others."""


class Session(NamedTuple):
    """What a trace's stateful arguments are, in terms of a session's length and capacity."""

    symbols: Mapping[int, Size]  # for those that the trace read from the state
    states: Mapping[Node, tuple[Hashable, int] | Tensor]  # a name and an axis, or a constant
    appended: Size = 0


# It gets the record, the parts of the stateful arguments, the length and the capacity.
Describe = Callable[[Record, Sequence[Any], Size, Size], Session]


def _form(value: Any, tensors: Sequence[Tensor], names: dict[int, str], path: str = "") -> Any:
    if isinstance(value, Tensor):
        index = next(i for i, tensor in enumerate(tensors) if tensor is value)
        names.setdefault(index, path[1:] or "output")
        return {"tensor": index}
    if isinstance(value, dict):
        return {"dict": {key: _form(item, tensors, names, f"{path}.{key}") for key, item in value.items()}}
    if isinstance(value, tuple | list):
        return {
            type(value).__name__: [_form(item, tensors, names, f"{path}.{i}") for i, item in enumerate(value)]
        }
    return {"value": value}


class Variant:
    """One program of a function."""

    def __init__(
        self, function: str, attempt: Attempt, trace: Trace, segment: Segment, describe: Describe | None
    ) -> None:
        record, self.function = trace.record, function
        self.sizes, self.lowering = record.sizes, Lowering(record.sizes, segment.nodes, record.values)
        self.arguments = dict(zip(record.inputs, attempt.given[0][0], strict=True))
        names: dict[int, str] = {}
        self.form = json.dumps(_form(attempt.result, attempt.contents.tensors, names))
        self.results = [names[index] for index in range(len(names))]
        own = {name: self.sizes.symbol(0, ARGUMENTS) for name in NUMBERS}
        self.session = (
            describe(record, attempt.arguments.parts, *own.values()) if describe else Session({}, {})
        )
        self.numbers = {number_of(symbol): f"the session's {name}" for name, symbol in own.items()}
        for node, name in self.arguments.items():
            self.numbers |= {
                number_of(size): f"{name}.shape[{d}]" for d, size in enumerate(record.first_dims[node])
            }
        rewritten = ((self._rewritten(size), relation) for size, relation in self.sizes.conditions)
        self.conditions = [c for c in dict.fromkeys(rewritten) if type(c[0]) is Polynomial or not holds(*c)]

    def _rewritten(self, size: Size) -> Size:
        total: Size = 0
        for atoms, factor in terms_of(size):
            total += factor * product(self.session.symbols.get(a, Polynomial({(a,): 1})) for a in atoms)
        return total

    def takes(self, shapes: Sequence[Sequence[int]], length: int) -> bool:
        """Whether its conditions on sizes hold."""
        values = [0] * len(self.sizes.atoms)
        given = [length, 1 << 40, *(size for shape in shapes for size in shape)]
        for number, value in zip(self.numbers, given, strict=True):
            values[number] = value
        try:
            for number, size in self.session.symbols.items():
                values[number] = self.sizes.value(size, values)
            return all(holds(self.sizes.value(size, values), relation) for size, relation in self.conditions)
        except ZeroDivisionError:
            return False

    def thresholds(self) -> set[int]:
        """The sizes near which a condition may change."""
        return {
            abs(factor) - (relation == "!=")
            for size, relation in self.conditions
            for atoms, factor in terms_of(size)
            if not atoms and relation != "=="
        }

    def fixed_sizes(self) -> str:
        texts = (self._text(*c) for c in self.conditions if c[1] == "==" and terms_of(c[0])[0][0] == ())
        return " and ".join(texts) or "a program serves only some sizes"

    def _name(self, number: int) -> str:
        return self.numbers.get(number) or f"({self.sizes.text(self.session.symbols[number], self._name)})"

    def _text(self, size: Size, relation: str) -> str:
        right = -sum(Polynomial({atoms: n}) if atoms else n for atoms, n in terms_of(size) if n < 0)
        left = size + right
        if type(left) is int:
            left, right, relation = right, left, relation.replace(">", "<")
        return f" {relation} ".join(self.sizes.text(side, self._name) for side in (left, right))

    def _sources(
        self, place: Callable[[Tensor], int], state: Callable[[Hashable, int], int]
    ) -> dict[Node, Source]:
        sources: dict[Node, Source] = {node: ("argument", name) for node, name in self.arguments.items()}
        written = {
            value.buffer
            for op, arguments, _ in self.lowering.steps
            for param, value in zip(op.definition.signature.arguments, arguments, strict=True)
            if param.written and value is not None
        }
        for node in (node for node in self.lowering.inputs if node.kind == "state"):
            held = self.session.states[node]
            if isinstance(held, Tensor):
                sources[node] = "weight", place(held.contiguous())
            else:
                is_written = self.lowering.layout(node).buffer in written
                sources[node] = (
                    "rows" if held[1] >= 0 else "new_value" if is_written else "old_value",
                    state(*held),
                )
        sources |= {node: ("weight", place(node.detail)) for node in self.lowering.weights}
        return dict(sorted(sources.items(), key=lambda item: ROLES[item[1][0]]))

    def add_to(
        self, image: Image, place: Callable[[Tensor], int], state: Callable[[Hashable, int], int]
    ) -> None:
        assembler = Assembler(image, self.sizes, [*self.numbers].index, self._rewritten)
        assembler.add_steps(self.lowering, self._sources(place, state), self.results)
        assembler.add_conditions(
            (size, relation, self._text(size, relation)) for size, relation in self.conditions
        )
        assembler.finish(len(self.numbers), self.function, self.form, self.session.appended)


def _at(line: str) -> str:
    return f", at {line}" if line else ""


def _only_segment(segments: Sequence[Segment]) -> Segment:
    nodes = [node for segment in segments if not segment.in_c for node in segment.nodes]
    # Once PyTorch has one call, it also makes what that reads, and each check.
    causes = [node for node in nodes if node.kind == "torch" or (node.kind == "check" and not node.operands)]
    if causes or nodes:
        first = (causes or nodes)[0]
        raise NotExportable(f"only PyTorch can run its {function_name(first)}{_at(first.line)}")
    if not segments:
        raise NotExportable("it gives no tensor")
    return segments[0]


class Functions:
    def __init__(self) -> None:
        self._traced: dict[Hashable, list[tuple[Replay, Variant]]] = {}
        self.variants: list[Variant] = []
        self.facts: dict[str, Tensor] = {}  # weights that no program reads, and C finds by name

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        tensors: dict[str, Tensor],
        state: Sequence[Any] = (),
        describe: Describe | None = None,
    ) -> tuple[Variant, Any]:
        """Gives function(tensors, *state), which must be plain containers. It traces that if it has to."""
        try:
            arguments = Arguments((tensors, *state), {})
            known = self._traced.setdefault((name, arguments.key), [])
            for replay, variant in known:
                if outcome := replay.run(arguments):
                    return variant, replay.finish(arguments, *outcome)
        except Unfit as reason:
            raise NotExportable(str(reason)) from None
        with without_collections():
            replay, variant, result = _trace(name, function, arguments, (tensors, *state), describe)
        known.append((replay, variant))
        self.variants.append(variant)
        return variant, result

    def operators(self) -> Iterator[Operator]:
        return iter({step.op: None for variant in self.variants for step in variant.lowering.steps})

    def add_to(self, image: Image, place: Callable[[Tensor], int]) -> None:
        """`place` gives a tensor's row among the image's weights."""
        states: dict[Hashable, int] = {}

        def state(name: Hashable, axis: int) -> int:
            if name not in states:
                states[name] = image.add("states", axis=axis)
            return states[name]

        for variant in self.variants:
            variant.add_to(image, place, state)


def _trace(
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    args: Sequence[Any],
    describe: Describe | None,
) -> tuple[Replay, Variant, Any]:
    guard = Guard(None, [function, *arguments.classes()])
    attempt = Attempt(guard, arguments, args, {})
    try:
        if guard.obstacle:
            raise Unfit(guard.obstacle)
        try:
            attempt.run(function)
        except BaseException as error:
            make_plain(attempt.trace.sizes)
            if isinstance(error, Abandon):
                function(*args)  # an error of the model's own says more
            raise
        attempt.describe_result()
        attempt.check()
        trace = attempt.record(only_values=True)
        segments = partition(trace)
        variant = Variant(name, attempt, trace, _only_segment(segments), describe)
        replay = Replay(schedule(trace, segments), guard)
    except (Abandon, Unfit, Unsupported) as reason:
        raise NotExportable(f"{reason}{_at(attempt.trace.obstacle_line)}") from None
    try:
        outcome = verification.verify(trace, segments, replay, arguments, attempt.contents.tensors)
    except verification.Imprecise:
        raise Disagreement("its result depends too much on rounding") from None
    except Unfit as reason:
        raise NotExportable(f"its program {reason}") from None
    return replay, variant, replay.finish(arguments, *outcome)

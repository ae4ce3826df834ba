"""One finished trace, ready to run again for any call that meets its conditions."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.arguments import Arguments
from ferrule._capture.graph import Node, Unfit, leaves, map_leaves
from ferrule._capture.guard import Guard
from ferrule._capture.lowering import Lowering
from ferrule._capture.memory import layout_of
from ferrule._capture.partition import GIVEN, Turn, called_with, partition
from ferrule._capture.program import Program
from ferrule._capture.record import ARGUMENTS, STATE, Record
from ferrule._capture.recorder import in_place, on_a_copy
from ferrule._capture.results import laid_out
from ferrule._capture.sizes import Polynomial, Size, Sizes, number_of

_Values = dict[Node, Any]
_Action = Callable[[_Values, list[int]], bool]


def _binder(dims: Sequence[Size]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """For sizes as they were first recorded: the dimensions that bind a symbol, and those that are fixed."""
    symbols = [(d, number_of(size)) for d, size in enumerate(dims) if type(size) is Polynomial]
    return symbols, [(d, size) for d, size in enumerate(dims) if type(size) is int]


def _span(dims: Sequence[Size]) -> slice:
    """Of a state's symbols, which are numbered in a row."""
    return slice(number_of(dims[0]), number_of(dims[-1]) + 1) if dims else slice(0)


def _filler(sizes: Sizes, template: Any) -> Callable[[_Values, list[int]], Any]:
    """Gives the template with values in place of its nodes and sizes."""
    varying = list({value: None for value in leaves(template) if type(value) is Polynomial})
    if not varying and not any(type(value) is Node for value in leaves(template)):
        return lambda values, symbols: template
    evaluate = sizes.evaluator(varying)

    def fill(values: _Values, symbols: list[int]) -> Any:
        known = dict(zip(varying, evaluate(symbols), strict=True))
        return map_leaves(
            lambda v: values[v] if type(v) is Node else known[v] if type(v) is Polynomial else v, template
        )

    return fill


def _finisher(order: tuple[int, ...] | None, is_own: bool) -> Callable[[Tensor], Tensor]:
    if order is None:
        return lambda tensor: tensor
    if order != tuple(sorted(order)):
        return functools.partial(laid_out, order, is_own)
    return (
        Tensor.contiguous
        if is_own
        else functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
    )


def _read_by(action: Turn | Node) -> list[Node]:
    if isinstance(action, Node):
        return [*called_with(action)]
    return [x for node in action.nodes for x in node.operands if type(x) is Node]


class Replay:
    def __init__(self, record: Record, guard: Guard) -> None:
        self.guard, self.template, self.tables, self.results = (
            guard,
            record.template,
            record.tables,
            record.results,
        )
        self.sizes = sizes = record.graph.sizes
        self.result_sizes = sizes.evaluator(record.result_sizes)
        self.operators = [(op, op.definition) for op in record.operators]
        self.symbol_count, self.counts = len(sizes.atoms), list(map(number_of, record.counts))
        self.inputs = [(node, _binder(record.first_dims[node])[0]) for node in record.inputs]
        fillers = functools.cache(lambda arguments: _filler(sizes, arguments))
        self.reads: list[tuple[int, Any, Any, list[Any]]] = [
            (
                r.part,
                r.function,
                fillers(r.arguments),
                [
                    (b, _span(record.first_dims[b])) if type(b) is Node else (None, number_of(b))
                    for b in r.bound
                ],
            )
            for r in record.reads
        ]
        self.commits = [(c.part, c.function, fillers(c.arguments)) for c in record.commits]
        self.conditions = collections.defaultdict(list)
        for condition in sizes.conditions:
            self.conditions[sizes.stage(condition[0])].append(condition)
        self.fits_arguments, self.fits_state = (sizes.checker(self.conditions[s]) for s in (ARGUMENTS, STATE))

        for node in record.graph.nodes:
            record.graph.dims(node)
        self.programs: list[Program] = []
        self.in_torch: list[Node] = []
        self.weights: _Values = {}
        self.actions: list[_Action] = []
        self.effects: _Values | None = (
            None  # what they gave in the trace, while the first run is compared with it
        )
        self.turns = partition(record)
        self._add_actions(record)
        self.weights |= {node: node.detail for node in record.values if node.kind == "weight"}
        # In the graph, a copy is the same node as its original.
        own = {node for turn in self.turns if turn.in_c for node in turn.exported} | record.allocated
        self.bases = [
            (slot, node, _finisher(order, node in own and node not in record.values[:i]))
            for i, (slot, node, order) in enumerate(record.bases)
        ]
        self.views = [self._torch_action(node, None) for node in record.views]
        self.layouts, self.may_catch = list(record.layouts.items()), record.may_catch
        self.asked = record.asked
        self.all_weights = [
            *self.weights.values(),
            *(w for program in self.programs for w in program.weights),
        ]
        checked = {id(w) for program in self.programs for w in program.weights}
        weights = [
            node.detail for node in record.graph.nodes if node.kind == "weight" and node not in record.folded
        ]
        self.shapes = [(w, w.shape, w.dtype, w.stride()) for w in weights if id(w) not in checked]
        effects = [
            i for i, node in enumerate(self.in_torch) if node.kind == "torch" and node.detail is not None
        ]
        self.has_effects = bool(effects)
        if effects:
            self.effects = {self.in_torch[i]: self.in_torch[i].detail for i in effects}
            later = self.in_torch[effects[0] :]
            if any(node.kind == "check" or any(sizes.stage(n) > STATE for n in node.dims) for node in later):
                raise Unfit("its code depends on values that come after a call to other processes")
            for node in self.effects:
                node.detail = None

    def _add_actions(self, record: Record) -> None:
        """Each value is dropped after its last use."""
        actions = [action for turn in self.turns for action in ([turn] if turn.in_c else turn.nodes)]
        reads = [*map(_read_by, actions)]
        last = {node: index for index, nodes in enumerate(reads) for node in nodes}
        last |= dict.fromkeys(record.values, len(actions))
        unshared: set[Node] = set()  # values that nothing else shows
        for index, (action, read) in enumerate(zip(actions, reads, strict=True)):
            if isinstance(action, Turn):
                lowering = Lowering(self.sizes, action.nodes, action.exported)
                self.programs.append(program := Program(lowering))
                self.actions.append(
                    functools.partial(_run_program, program, lowering.inputs, action.exported)
                )
                unshared.update(action.exported)
                read = lowering.inputs
            else:
                self.weights |= {x: x.detail for x in read if x.kind == "weight"}
                self.in_torch.append(action)
                may_write = (
                    bool(read) and read[0] in unshared and last[read[0]] == index and read[0] not in read[1:]
                )
                self.actions.append(self._torch_action(action, record.guessed.get(action), may_write))
                if action in record.allocated:
                    unshared.add(action)
                elif action.kind != "check":
                    unshared.difference_update(read)
            spent = [node for node in read if last[node] == index and node.kind not in GIVEN]
            if spent and index + 1 < len(actions):
                self.actions.append(functools.partial(_forget, spent))

    def _torch_action(self, node: Node, guessed: Sequence[Size] | None, may_write: bool = False) -> _Action:
        assert node.call
        function, fill = node.call.function, _filler(self.sizes, (node.call.args, node.call.kwargs))
        if may_write and isinstance(function, functools.partial) and function.func is on_a_copy:
            function = functools.partial(in_place, *function.args)
        binds, fixed = _binder(guessed or ())
        stage = max(map(self.sizes.stage, guessed or ()), default=0)
        fits = self.sizes.checker(self.conditions[stage]) if binds else None

        def run(values: _Values, symbols: list[int]) -> bool:
            args, kwargs = fill(values, symbols)
            value = values[node] = (
                self.effects[node] if self.effects and node in self.effects else function(*args, **kwargs)
            )
            if node.kind == "check":
                return bool(repr(value) == node.detail)
            if guessed is None:
                return True
            shape = value.shape
            if len(shape) != len(guessed) or any(shape[d] != size for d, size in fixed):
                return False
            for d, number in binds:
                symbols[number] = shape[d]
            return fits is None or fits(symbols)

        return run

    def _applies(self, arguments: Arguments) -> bool:
        for index, layout in self.layouts:
            if layout_of(arguments.tensors[index]) != layout:
                return False
        for op, definition in self.operators:
            if op.definition is not definition:
                return False
        for weight, shape, dtype, strides in self.shapes:
            if weight.shape != shape or weight.dtype is not dtype or weight.stride() != strides:
                return False
        for weight, field, value in self.asked:
            if getattr(weight, field) != value:
                return False
        return (
            self.guard.holds()
            and self.guard.tensors.isdisjoint(arguments.places)
            and not arguments.need_gradients(self.all_weights)
        )

    def run(self, arguments: Arguments) -> tuple[list[Tensor], list[int]] | None:
        """The result's tensors, and the symbols' values. None, with nothing changed, if a condition fails."""
        symbols, values = [0] * self.symbol_count, self.weights.copy()
        for (node, binds), tensor in zip(self.inputs, arguments.tensors, strict=True):
            shape, values[node] = tensor.shape, tensor
            for d, number in binds:
                symbols[number] = shape[d]
        for number, count in zip(self.counts, arguments.counts, strict=True):
            symbols[number] = count
        if not (self.fits_arguments(symbols) and self._applies(arguments)):
            return None
        parts, filled = arguments.parts, _Filled(values, symbols)
        for part, function, fill, bound in self.reads:
            found = function(parts[part], *filled[fill])
            if len(found) != len(bound):
                return None
            for value, (node, binds) in zip(found, bound, strict=False):
                if node is None:
                    symbols[binds] = value
                else:
                    values[node] = tensor = value[0]
                    symbols[binds] = tensor.shape
        if not self.fits_state(symbols):
            return None
        for action in self.actions:
            if not action(values, symbols):
                return None
        for slot, node, finish in self.bases:
            values[slot] = finish(values[node])
        for action in self.views:
            action(values, symbols)
        return [values[node] for node in self.results], symbols

    def finish(self, arguments: Arguments, tensors: list[Tensor], symbols: list[int]) -> Any:
        """Changes the stateful arguments as the call would have, and gives its result."""
        filled = _Filled({}, symbols)
        for part, function, fill in self.commits:
            function(arguments.parts[part], *filled[fill])
        for table, after in zip(arguments.tables, self.tables, strict=True):
            table.update(after)
        return self.template.fill(tensors, self.result_sizes(symbols), arguments)


class _Filled(dict[Any, Any]):
    """Every layer of a cache asks for the same."""

    def __init__(self, values: _Values, symbols: list[int]) -> None:
        self.given = values, symbols

    def __missing__(self, fill: Any) -> Any:
        self[fill] = fill(*self.given)
        return self[fill]


def _forget(nodes: Sequence[Node], values: _Values, symbols: list[int]) -> bool:
    for node in nodes:
        values.pop(node, None)
    return True


def _run_program(
    program: Program, inputs: Sequence[Node], exported: Sequence[Node], values: _Values, symbols: list[int]
) -> bool:
    results = program(
        [values[node] if node.kind == "state" else values[node].contiguous() for node in inputs], symbols
    )
    values.update(zip(exported, results or (), strict=False))
    return results is not None

"""One finished trace, ready to run again for any call that meets its conditions."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._capture.arguments import Arguments
from ferrule._capture.guard import Guard
from ferrule._capture.memory import layout_of
from ferrule._capture.nodes import Node, Unfit, leaves, map_leaves
from ferrule._capture.program import Program
from ferrule._capture.record import ARGUMENTS, STATE
from ferrule._capture.results import laid_out
from ferrule._capture.schedule import CallTorch, Forget, RunProgram, Schedule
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


class OneProgram(NamedTuple):
    """A replay for as long as its state and its guard stay as they are. It gives one tensor."""

    program: Program
    inputs: list[int | Tensor]  # an argument's place, or a state
    numbers: list[int | tuple[int, int]]  # itself, or an argument's place and a dimension


class Replay:
    def __init__(self, schedule: Schedule, guard: Guard) -> None:
        record = schedule.record
        self.guard, self.template, self.tables, self.results = (
            guard,
            record.template,
            record.tables,
            record.results,
        )
        self.sizes = sizes = record.sizes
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
        if schedule.actions and type(schedule.actions[0]) is RunProgram:  # which has those on the state
            self.conditions.pop(STATE, None)
        self.fits_arguments, self.fits_state = (sizes.checker(self.conditions[s]) for s in (ARGUMENTS, STATE))

        self.programs: list[Program] = []
        self.in_torch = [action for action in schedule.actions if type(action) is CallTorch]
        read = [x for action in self.in_torch for x in leaves(action.call[1:]) if type(x) is Node]
        self.weights: _Values = {x: x.detail for x in (*read, *record.values) if x.kind == "weight"}
        self.actions = [*map(self._action, schedule.actions)]
        # In the graph, a copy is the same node as its original.
        self.bases = [
            (slot, node, _finisher(order, node in schedule.own and node not in record.values[:i]))
            for i, (slot, node, order) in enumerate(record.bases)
        ]
        self.views = [*map(self._action, schedule.views)]
        self.layouts, self.may_catch = list(record.layouts.items()), record.may_catch
        self.asked = record.asked
        first = schedule.actions[0] if schedule.actions else None
        self.only_gives_its_programs_result = (
            isinstance(first, RunProgram)
            and not (schedule.actions[1:] or schedule.views or self.commits or self.layouts or self.counts)
            and [(slot, node) for slot, node, _ in record.bases]
            == [*zip(record.results, first.outputs, strict=False)]
            and len(record.results) == len(first.outputs) == 1
        )
        self.all_weights = [
            *self.weights.values(),
            *(w for program in self.programs for w in program.weights),
        ]
        checked = {id(w) for program in self.programs for w in program.weights}
        self.shapes = [(w, w.shape, w.dtype, w.stride()) for w in schedule.weights if id(w) not in checked]
        self._take_effects([action.node for action in self.in_torch])

    def _take_effects(self, nodes: Sequence[Node]) -> None:
        """`effects` are what calls to other processes gave in the trace, while the first run is compared."""
        effects = [i for i, node in enumerate(nodes) if node.kind == "torch" and node.detail is not None]
        self.has_effects = bool(effects)
        self.effects: _Values | None = {nodes[i]: nodes[i].detail for i in effects}
        for node in nodes[effects[0] :] if effects else ():
            if node.kind == "check" or any(self.sizes.stage(size) > STATE for size in node.dims):
                raise Unfit("its code depends on values that come after a call to other processes")
        for node in self.effects:
            node.detail = None

    def _action(self, action: RunProgram | CallTorch | Forget) -> _Action:
        if isinstance(action, Forget):
            return functools.partial(_forget, action.nodes)
        if isinstance(action, RunProgram):
            self.programs.append(program := Program(action.parts))
            return functools.partial(_run_program, program, action.outputs)
        node, (function, *arguments), guessed = action
        fill, (binds, fixed) = _filler(self.sizes, tuple(arguments)), _binder(guessed or ())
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

    def is_current(self) -> bool:
        """Whether all that it read, other than its arguments, is as it was."""
        for op, definition in self.operators:
            if op.definition is not definition:
                return False
        for weight, shape, dtype, strides in self.shapes:
            if weight.shape != shape or weight.dtype is not dtype or weight.stride() != strides:
                return False
        for weight, field, value in self.asked:
            if getattr(weight, field) != value:
                return False
        return self.guard.holds()

    def _applies(self, arguments: Arguments) -> bool:
        for index, layout in self.layouts:
            if layout_of(arguments.tensors[index]) != layout:
                return False
        return (
            self.is_current()
            and self.guard.tensors.isdisjoint(arguments.places)
            and not arguments.need_gradients(self.all_weights)
        )

    def bind(self, arguments: Arguments) -> tuple[_Values, list[int]] | None:
        """The tensors and the symbols that it starts from. None if a condition on those fails."""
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
        return (values, symbols) if self.fits_state(symbols) else None

    def as_one_program(self, arguments: Arguments) -> OneProgram | None:
        if not (self.only_gives_its_programs_result and (bound := self.bind(arguments))):
            return None
        (values, symbols), parts = bound, self.programs[0].parts
        places = {node: place for place, (node, _) in enumerate(self.inputs)}
        sizes = {number: (place, d) for place, (_, binds) in enumerate(self.inputs) for d, number in binds}
        inputs = [places[node] if node in places else values[node] for node in parts.inputs]
        return OneProgram(self.programs[0], inputs, [sizes.get(n, symbols[n]) for n in parts.symbols])

    def run(self, arguments: Arguments) -> tuple[list[Tensor], list[int]] | None:
        """The result's tensors, and the symbols' values. None, with nothing changed, if a condition fails."""
        if not (bound := self.bind(arguments)):
            return None
        values, symbols = bound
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


def _run_program(program: Program, outputs: Sequence[Node], values: _Values, symbols: list[int]) -> bool:
    results = program(values, symbols)
    values.update(zip(outputs, results or (), strict=False))
    return results is not None

"""Puts a call's result together again, around other tensors."""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import sys
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ferrule._capture import understood
from ferrule._capture.arguments import CONSTANTS, Arguments
from ferrule._capture.nodes import Unfit
from ferrule._capture.sizes import Size
from ferrule._capture.traced_int import TracedInt

_TENSORS, _SIZES, _OBJECTS, _PARTS, _CONTAINERS = range(5)


def _set_state(value: Any, state: Any) -> None:
    """As `copy` does."""
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, item in (slots or {}).items():
        setattr(value, name, item)


def _set_items(value: Any, *flat: Any) -> None:
    for key, item in zip(flat[::2], flat[1::2], strict=True):
        value[key] = item


def _set_output(output: Any, count: int, *flat: Any) -> None:
    """A model's output would run its whole constructor again, which is a hundredth of a small step."""
    pairs = [*zip(flat[::2], flat[1::2], strict=True)]
    vars(output).update(pairs[:count])
    for key, value in pairs[count:]:
        collections.OrderedDict.__setitem__(output, key, value)


_INSTRUCTIONS: dict[str, Any] = {
    "tuple": lambda *items: items,
    "list": list,
    "dict": dict,
    "call": lambda function, *args: function(*args),
    "new": lambda kind, *args: kind.__new__(kind, *args),
    "new output": collections.OrderedDict.__new__,
    "set output": _set_output,
    "set state": _set_state,
    "set items": _set_items,
    "append": lambda value, *items: [value.append(item) for item in items],
}


class Template(NamedTuple):
    """Its values are numbered. Each is a constant, a hole, or what an instruction makes of earlier ones."""

    values: list[Any]  # the constants, and the objects that are not the call's own, with None for the rest
    holes: list[tuple[int, int, int]]  # a value, where it comes from, and its place there
    code: list[tuple[int, str, list[int]]]
    result: int

    @property
    def shared(self) -> list[Any]:
        return [value for value in self.values if type(value) not in CONSTANTS]

    def fill(self, tensors: Sequence[Tensor], sizes: Sequence[int], arguments: Arguments) -> Any:
        values = self.values.copy()
        sources = tensors, sizes, arguments.objects, arguments.parts, arguments.containers
        for number, source, place in self.holes:
            values[number] = sources[source][place]
        for number, name, operands in self.code:
            values[number] = _INSTRUCTIONS[name](*[values[operand] for operand in operands])
        return values[self.result]


def _is_importable(value: Any) -> bool:
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _copies_itself(kind: type) -> bool:
    """Whether users' code would run to copy its objects, which no guard would watch."""
    names = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__"}
    methods = (vars(base)[name] for base in kind.__mro__ for name in names & vars(base).keys())
    return any(
        type(method) is types.FunctionType and understood.is_users(understood.home_of(method))
        for method in methods
    )


def _flat(pairs: Any) -> list[Any]:
    return [item for pair in pairs for item in pair]


class Contents:
    """Takes a result apart."""

    def __init__(self, result: Any, arguments: Arguments, held: Collection[int]) -> None:
        """`held` are the objects that were there before the call."""
        self.tensors: list[Tensor] = []
        self.sizes: list[Size] = []
        self.copied: dict[int, Any] = {}
        self._held, self._numbers = held, dict[int, int]()
        self._given = {
            id(value): (source, place)
            for source, values in (
                (_OBJECTS, arguments.objects),
                (_PARTS, arguments.parts),
                (_CONTAINERS, arguments.containers),
            )
            for place, value in enumerate(values)
        }
        self.template = Template([], [], [], 0)
        try:
            self.template = self.template._replace(result=self._add(result))
        except (TypeError, AttributeError, RecursionError) as error:
            raise Unfit(f"its result cannot be copied: {error}") from None

    def _value(self, value: Any = None) -> int:
        self.template.values.append(value)
        return len(self.template.values) - 1

    def _hole(self, source: int, place: int) -> int:
        self.template.holes.append((number := self._value(), source, place))
        return number

    def _instruction(self, name: str, *operands: Any) -> int:
        numbers = [*map(self._add, operands)]
        self.template.code.append((number := self._value(), name, numbers))
        return number

    def _add(self, value: Any) -> int:
        if type(value) in CONSTANTS or type(value) is bytes:
            return self._value(value)
        if id(value) not in self._numbers:
            self._numbers.setdefault(id(value), self._new(value))
        return self._numbers[id(value)]

    def _new(self, value: Any) -> int:
        if id(value) in self._given:
            return self._hole(*self._given[id(value)])
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return self._hole(_TENSORS, len(self.tensors) - 1)
        if type(value) is TracedInt:
            self.sizes.append(value.polynomial)
            return self._hole(_SIZES, len(self.sizes) - 1)
        is_code = isinstance(value, type | types.FunctionType)
        if id(value) in self._held or (is_code and _is_importable(value)):
            return self._value(value)
        if is_code or isinstance(value, nn.Module) or _copies_itself(type(value)):
            raise Unfit(f"its result has a {type(value).__name__} that cannot be copied")
        self.copied[id(value)] = value
        return self._instruction("tuple", *value) if type(value) is tuple else self._copy(value)

    def _copy(self, value: Any) -> int:
        """It has its number before it is filled, since it may hold itself."""
        kind, fillings = type(value), list[tuple[Any, ...]]()
        making: tuple[Any, ...]
        if kind is list or kind is dict:
            making = (kind.__name__,)
            fillings = [("append", *value) if kind is list else ("set items", *_flat(value.items()))]
        elif isinstance(value, collections.OrderedDict) and dataclasses.is_dataclass(kind):
            pairs = [*vars(value).items(), *collections.OrderedDict.items(value)]
            making, fillings = ("new output", kind), [("set output", len(vars(value)), *_flat(pairs))]
        else:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # there is only one
                del self.copied[id(value)]
                return self._value(value)
            function, args, *rest = reduced
            state, items, entries = (*rest, None, None, None)[:3]
            making = ("new", *args) if function is vars(copyreg)["__newobj__"] else ("call", function, *args)
            fillings += [("append", *items)] if items else []
            fillings += [("set items", *_flat(entries))] if entries else []
            fillings += [("set state", state)] if state is not None else []
        number = self._numbers.setdefault(id(value), self._instruction(*making))
        for name, *operands in fillings:
            self._instruction(name, value, *operands)
        return number

"""Takes a call's arguments apart, and puts its result together again."""

from __future__ import annotations

import collections
import dataclasses
import io
import pickle
import sys
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import understood
from ferrule._capture.graph import Unfit
from ferrule._capture.sizes import Size
from ferrule._capture.traced_int import TracedInt
from ferrule._torch import private

_CONSTANTS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_MOST_DEPTH = 8

# For each type of argument that a call may change: a function that adds its parts and tables to the
# Arguments, and gives all else that the call could see of it. Its parts must tell the tracer what they do.
STATEFUL: dict[type, Callable[[Any, Arguments], Hashable]] = {}


class Count(int):
    """An argument that one program serves for any value that is not negative."""


class Arguments:
    """`key` has all that is not a tensor's sizes and values, a count, or a part's state."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.counts: list[int] = []
        self.objects: list[Any] = []  # the stateful ones, which a result may hold
        self.parts: list[Any] = []
        self.tables: list[
            dict[Any, Any]
        ] = []  # plain dicts in them, which end each run as they ended the trace
        self.holders: list[Any] = []  # other dicts and lists in them, which a program leaves alone
        self.containers: list[Any] = []  # each list and dict, which a result may hold
        self.kinds: dict[type, None] = {}  # the classes whose methods the call may run
        self.attributes: set[str] = set()  # the names of those that its tensors have
        self._container_places: dict[int, int] = {}
        self.places: dict[int, int] = {}
        self.form = self.add(args), self.add(kwargs), torch.get_default_dtype()
        self.key = self.form, *[tuple(table.items()) for table in self.tables]

    def add(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, repr(value) if kind is float else value
        if kind is Tensor or kind is nn.Parameter:
            if not value.is_cpu or value.layout != torch.strided or value.is_nested or not value.numel():
                raise Unfit("a tensor is empty, or not an ordinary one on the CPU")
            place = self.places.setdefault(id(value), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(value)
            if names := value.__dict__:
                self.attributes.update(names)
            return (
                place,
                value.dtype,
                value.ndim if kind is Tensor else value.shape,
                value.requires_grad,
                *names,
            )
        if kind in STATEFUL:
            self.objects.append(value)
            return kind, STATEFUL[kind](value, self)
        if kind is Count:
            self.counts.append(int(value))
            return kind
        is_table = kind is dict or (isinstance(value, dict) and dataclasses.is_dataclass(value))
        if depth >= _MOST_DEPTH or not (is_table or isinstance(value, tuple | list)):
            raise Unfit(f"an argument is a {kind.__name__}")
        if kind is not tuple:
            place = self._container_places.setdefault(id(value), len(self.containers))
            if place < len(self.containers):
                return list, place
            self.containers.append(value)
        form: list[Any]
        if is_table:
            form = [(k if type(k) is str else self.add(k), self.add(v, depth + 1)) for k, v in value.items()]
        else:
            form = [self.add(item, depth + 1) for item in value]
        if kind not in (list, dict, tuple):
            self.kinds[kind] = None
            if any(getattr(base, "__slots__", None) for base in kind.__mro__):
                raise Unfit(f"an argument is a {kind.__name__}")
            form.append(self.add(getattr(value, "__dict__", None), depth + 1))
        return kind, *form

    def contents(self) -> list[list[int]]:
        """Of its containers, to tell whether a call has changed one."""
        return [
            [*map(id, (*c, *c.values()) if isinstance(c, dict) else c)]
            for c in (*self.containers, *map(vars, self.tensors))
        ]

    def undoer(self) -> Callable[[], None]:
        """Puts the tables and holders back as they are now."""
        pairs = [(holder, holder.copy()) for holder in self.tables + self.holders]

        def undo() -> None:
            for holder, old in pairs:
                holder.clear()
                (holder.extend if type(holder) is list else holder.update)(old)

        return undo

    def need_gradients(self, weights: Sequence[Tensor]) -> bool:
        return private.needs_grad((self.tensors, weights), {})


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


class Template:
    """A result, pickled with holes for its tensors, its sizes, and the objects that are not its own."""

    def __init__(self, result: Any, arguments: Arguments, held: Collection[int]) -> None:
        """`held` are the objects that were there before the call."""
        self.tensors: list[Tensor] = []
        self.sizes: list[Size] = []
        self.shared: list[Any] = []
        self.held = held
        self.copied: set[int] = set()  # only while the result lives
        self.holes: dict[int, tuple[int, int]] = {
            id(value): (kind, i)
            for kind, values in ((2, arguments.objects), (3, arguments.parts), (5, arguments.containers))
            for i, value in enumerate(values)
        }
        stream = io.BytesIO()
        pickler = _Writer(stream)
        pickler.hole = self._hole
        try:
            pickler.dump(result)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise Unfit(f"its result cannot be copied: {error}") from None
        self.pickled = stream.getvalue()
        del self.holes, self.held

    def _hole(self, value: Any) -> tuple[int, int] | None:
        if type(value) in _CONSTANTS:
            return None
        if id(value) not in self.holes:
            places: list[Any]
            if isinstance(value, Tensor):
                kind, places = 0, self.tensors
            elif type(value) is TracedInt:
                kind, places = 1, self.sizes
            elif id(value) in self.held or (
                isinstance(value, type | types.FunctionType) and _is_importable(value)
            ):
                kind, places = 4, self.shared
            elif isinstance(value, type | nn.Module | types.FunctionType) or _copies_itself(type(value)):
                raise Unfit(f"its result has a {type(value).__name__} that cannot be copied")
            else:
                self.copied.add(id(value))
                return None
            self.holes[id(value)] = kind, len(places)
            places.append(value.polynomial if kind == 1 else value)
        return self.holes[id(value)]

    def fill(self, tensors: Sequence[Tensor], sizes: Sequence[int], arguments: Arguments) -> Any:
        reader = _Reader(io.BytesIO(self.pickled))
        reader.sources = tensors, sizes, arguments.objects, arguments.parts, self.shared, arguments.containers
        return reader.load()


def _new_output(kind: Any, attributes: dict[str, Any], items: Sequence[tuple[str, Any]]) -> Any:
    output = collections.OrderedDict.__new__(kind)
    vars(output).update(attributes)
    for key, value in items:
        collections.OrderedDict.__setitem__(output, key, value)
    return output


class _Writer(pickle.Pickler):
    hole: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.hole(value)

    def reducer_override(self, value: Any) -> Any:
        """A model's output would run its whole constructor again, which is a hundredth of a small step."""
        if isinstance(value, collections.OrderedDict) and dataclasses.is_dataclass(type(value)):
            return _new_output, (type(value), {**vars(value)}, [*collections.OrderedDict.items(value)])
        return NotImplemented


class _Reader(pickle.Unpickler):
    sources: tuple[Sequence[Any], ...]

    def persistent_load(self, hole: tuple[int, int]) -> Any:
        return self.sources[hole[0]][hole[1]]

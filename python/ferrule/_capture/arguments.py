"""Takes a call's arguments apart, and puts its result together again."""

from __future__ import annotations

import dataclasses
import io
import pickle
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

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
            return place, value.dtype, value.ndim if kind is Tensor else value.shape
        if kind in STATEFUL:
            self.objects.append(value)
            return kind, STATEFUL[kind](value, self)
        if kind is Count:
            self.counts.append(int(value))
            return kind
        if kind is list or kind is dict:
            self.holders.append(value)
        if depth < _MOST_DEPTH and isinstance(value, tuple | list):
            return kind, *[self.add(item, depth + 1) for item in value]
        if (
            depth < _MOST_DEPTH
            and isinstance(value, dict)
            and (kind is dict or dataclasses.is_dataclass(value))
        ):
            return kind, *[(name, self.add(item, depth + 1)) for name, item in value.items()]
        raise Unfit(f"an argument is a {kind.__name__}")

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


class Template:
    """A result, pickled with holes for its tensors, its sizes, and the objects that are not its own."""

    def __init__(self, result: Any, arguments: Arguments) -> None:
        self.tensors: list[Tensor] = []
        self.sizes: list[Size] = []
        self.shared: list[Any] = []
        self.holes: dict[int, tuple[int, int]] = {
            id(value): (2, i) for i, value in enumerate(arguments.objects)
        }
        self.holes |= {id(value): (3, i) for i, value in enumerate(arguments.parts)}
        stream = io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": lambda _, value: self._hole(value)})(
            stream
        )
        try:
            pickler.dump(result)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise Unfit(f"its result cannot be copied: {error}") from None
        self.pickled = stream.getvalue()
        self.holes.clear()

    def _hole(self, value: Any) -> tuple[int, int] | None:
        if type(value) in _CONSTANTS:
            return None
        if id(value) not in self.holes:
            places: list[Any]
            if isinstance(value, Tensor):
                kind, places = 0, self.tensors
            elif type(value) is TracedInt:
                kind, places = 1, self.sizes
            elif isinstance(value, type | nn.Module | types.FunctionType):
                kind, places = 4, self.shared
            else:
                return None
            self.holes[id(value)] = kind, len(places)
            places.append(value.size if kind == 1 else value)
        return self.holes[id(value)]

    def fill(self, tensors: Sequence[Tensor], sizes: Sequence[int], arguments: Arguments) -> Any:
        reader = _Reader(io.BytesIO(self.pickled))
        reader.sources = tensors, sizes, arguments.objects, arguments.parts, self.shared
        return reader.load()


class _Reader(pickle.Unpickler):
    sources: tuple[Sequence[Any], ...]

    def persistent_load(self, hole: tuple[int, int]) -> Any:
        return self.sources[hole[0]][hole[1]]

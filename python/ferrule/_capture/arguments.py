"""Takes a call's arguments apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture.nodes import Unfit
from ferrule._torch import private

CONSTANTS = {type(None), bool, int, float, str, torch.dtype, torch.device}
MOST_DEPTH = 8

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
        self.written: set[int] = set()  # the storages that a run writes in place
        self.kinds: dict[type, None] = {}  # the classes whose methods the call may run
        self.attributes: set[str] = set()  # the names of those that its tensors have
        self._container_places: dict[int, int] = {}
        self.places: dict[int, int] = {}
        self.form = self.add(args), self.add(kwargs), torch.get_default_dtype()
        self.key = self.form, *[tuple(table.items()) for table in self.tables]

    def add(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in CONSTANTS:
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
        if depth >= MOST_DEPTH or not (is_table or isinstance(value, tuple | list)):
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

    def classes(self) -> list[type]:
        """Those whose methods the call may run."""
        return [*dict.fromkeys([*map(type, self.objects + self.parts), *self.kinds])]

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

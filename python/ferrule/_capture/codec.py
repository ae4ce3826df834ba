"""A schedule as JSON and bytes. It holds no code: it only names PyTorch's functions, and a few of ours."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ferrule._capture.nodes import Call, Node
from ferrule._capture.program import Parts
from ferrule._capture.record import STORABLE, Access, Base, Record
from ferrule._capture.schedule import CallTorch, Forget, RunProgram, Schedule
from ferrule._capture.sizes import Atom, Polynomial, Sizes
from ferrule._capture.template import Template
from ferrule._torch import private
from ferrule._torch.operator import Operator
from ferrule._torch.registry import defined_operator

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Access, Atom, Base, Call, CallTorch, Forget, Parts, Record, RunProgram, Schedule, Template)
}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
_NAMED = {"...": ..., "getitem": operator.getitem, "is": operator.is_, "len": len}
_NAMED |= {kind.__name__: kind for kind in (bool, int, float)}
_HOMES = {"torch": torch, "Tensor": Tensor, "functional": functional}
_PYTHON_HOMES = ("torch.functional", "torch.nn.functional", Tensor.__pow__.__globals__["__name__"])
_COMPILED = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_ENUMS = torch.dtype, torch.layout, torch.memory_format


def _of_torch(home: str, name: str) -> Any:
    found = getattr(_HOMES[home], name, None)
    if isinstance(found, types.GetSetDescriptorType):
        return found.__get__
    is_function = isinstance(found, types.FunctionType) and found.__module__ in _PYTHON_HOMES
    return found if is_function or isinstance(found, (*_COMPILED, *_ENUMS)) else None


def _name_of(value: Any) -> list[str]:
    for name, known in (_NAMED | STORABLE).items():
        if known is value:
            return ["named", name]
    if isinstance(value, private.OpOverload | private.OpOverloadPacket):
        return ["dispatched", str(value)]
    owner = value.__self__ if isinstance(value, types.MethodWrapperType) else value
    name = str(value).removeprefix("torch.") if isinstance(value, _ENUMS) else getattr(owner, "__name__", "")
    for home in _HOMES:
        if _of_torch(home, name) == value:
            return ["torch's", home, name]
    raise ValueError(f"{value!r} has no name")


class Encoder:
    def __init__(self, held: Mapping[int, int], shared: Sequence[Any], constants: Sequence[Tensor]) -> None:
        """`held` numbers the objects that a guard reaches, as it must the `shared` ones and the weights."""
        self.held, self.shared, self.constants = held, {*map(id, shared)}, {*map(id, constants)}
        self.blobs: list[bytes] = []
        self.nodes: dict[Node, int] = {}
        self.names: dict[int, Any] = {}

    def node_table(self) -> list[Any]:
        return [
            self((n.kind, n.dims, n.dtype, n.is_late, n.detail if n.kind in ("weight", "check") else None))
            for n in self.nodes
        ]

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is Node:
            return ["node", self.nodes.setdefault(value, len(self.nodes))]
        if kind is Polynomial:
            return ["polynomial", value.terms]
        if id(value) in self.constants:
            data = bytes(value.contiguous().view(-1).view(torch.uint8).numpy()) if value.numel() else b""
            return ["constant", *map(self, (data, value.dtype, value.shape, value.stride()))]
        if id(value) in self.shared or isinstance(value, Tensor):
            if id(value) not in self.held:
                raise ValueError(f"a {kind.__name__} of its own is out of the guard's sight")
            return ["held", self.held[id(value)]]
        if kind is Parts and not isinstance(value.listing, str):
            value = value._replace(listing=value.listing())
        if kind in (_COLLECTIONS.get(kind.__name__), _RECORDS.get(kind.__name__)):
            return [kind.__name__, *map(self, value)]
        return self._other(value, kind)

    def _other(self, value: Any, kind: type) -> Any:
        if kind is bytes:
            self.blobs.append(value)
            return ["bytes", len(self.blobs) - 1]
        if kind is dict:
            return ["dict", *map(self, value.items())]
        if kind is slice:
            return ["slice", *map(self, (value.start, value.stop, value.step))]
        if kind is torch.device:
            return ["device", str(value)]
        if kind is Sizes:
            return ["sizes", self(value.atoms), self([*value.conditions])]
        if kind is Operator:
            return ["operator", value.name, value.definition.digest]
        if kind is functools.partial and not value.keywords:
            return ["partial", *map(self, (value.func, *value.args))]
        if id(value) not in self.names:
            self.names[id(value)] = value, _name_of(value)
        return self.names[id(value)][1]


def _constant(data: bytes, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        return tensor.copy_(torch.frombuffer(bytearray(data), dtype=dtype).view(shape)) if data else tensor


def _sizes(atoms: list[Atom], conditions: list[Any]) -> Sizes:
    sizes = Sizes()
    sizes.atoms, sizes.conditions = atoms, dict.fromkeys(conditions)
    return sizes


def _operator(name: str, digest: str) -> Operator:
    op = defined_operator(name)
    if op is None or op.definition.digest != digest:
        raise ValueError(f"{name} has changed")
    return op


class Decoder:
    def __init__(self, held: Sequence[Any], blobs: Sequence[bytes], node_table: Sequence[Any]) -> None:
        self.nodes: list[Node] = []
        self.makers: dict[str, Any] = _RECORDS | {
            "bytes": blobs.__getitem__,
            "constant": _constant,
            "device": torch.device,
            "dict": lambda *items: dict(items),
            "dispatched": lambda name: operator.attrgetter(name)(torch.ops),
            "held": held.__getitem__,
            "named": (_NAMED | STORABLE).__getitem__,
            "node": self.nodes.__getitem__,
            "operator": _operator,
            "partial": functools.partial,
            "sizes": _sizes,
            "slice": slice,
            "torch's": _of_torch,
        }
        for kind, dims, dtype, is_late, detail in map(self, node_table):
            self.nodes.append(node := Node(kind, dims, dtype, (), detail))
            node.is_late = is_late

    def __call__(self, value: Any) -> Any:
        if type(value) is not list:
            return value
        tag, *parts = value
        if tag == "polynomial":
            return Polynomial({tuple(atoms): factor for atoms, factor in parts[0]})
        return (
            _COLLECTIONS[tag](map(self, parts))
            if tag in _COLLECTIONS
            else self.makers[tag](*map(self, parts))
        )

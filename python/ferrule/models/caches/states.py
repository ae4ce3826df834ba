"""A cache's states under a trace: all that it holds but preallocated rows, such as a recurrent layer's.

The call runs transformers' own code on copies. The old states are its arguments, and the new ones results.
So a call that fails, or that must start again, leaves them as they were. Only a static layer's new rows are
written in place, since they count for nothing until its length has grown."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, EncoderDecoderCache, StaticLayer

from ferrule._capture import tracer
from ferrule._capture.arguments import MOST_DEPTH, Arguments
from ferrule._capture.nodes import Unfit
from ferrule._capture.record import storable
from ferrule._capture.traced_int import TracedInt
from ferrule._torch import private

_ROWS, _COUNT = ("keys", "values"), "cumulative_length_int"  # of a static layer
_ABSENT = b"absent"  # which a result can hold, and a state is not
_Change = tuple[Any, str, Any]  # an object, an attribute, and its new value
_Write = tuple[Tensor, Tensor]  # a state, and its new values


# The classes whose objects have states, each with the attributes that are none.
HOLDERS: dict[type, frozenset[str]] = {
    kind: frozenset()
    for name, kind in vars(cache_utils).items()
    if name == "LinearAttentionLayer" or (isinstance(kind, type) and issubclass(kind, StaticLayer))
}


def _states(holder: Any) -> dict[str, Any]:
    others = HOLDERS[type(holder)]
    return {name: value for name, value in vars(holder).items() if name not in others}


def _bound_names(holder: Any) -> list[str]:
    """What a run takes from a static layer itself: rows that it writes in place, and a count that varies."""
    if not isinstance(holder, StaticLayer):
        return []
    return [name for name in (*_ROWS, _COUNT) if type(vars(holder).get(name)) in (Tensor, int)]


@storable
def _bound(layer: Any) -> list[Any]:
    values = [getattr(layer, name) for name in _bound_names(layer)]
    return [value if type(value) is int else (value, (0, 1, 2, 3)) for value in values]


def _form(value: Tensor | int, arguments: Arguments) -> Hashable:
    if isinstance(value, int):
        return int
    if not (value.is_cpu and value.ndim == 4 and value.is_contiguous()) or value.requires_grad:
        raise Unfit("its static cache needs gradients, or is not contiguous on the CPU")
    if (storage := private.storage_of(value)) in arguments.written:
        raise Unfit("two tensors of its static cache share their memory")
    arguments.written.add(storage)
    return Tensor, value.dtype


def key_of(holder: Any, arguments: Arguments) -> Hashable:
    """A call that changes the holder itself then changes an argument."""
    if getattr(holder, "record_past", False):
        raise Unfit("its cache records the past of a state")
    bound, key = _bound_names(holder), list[Any]([type(holder)])
    for name, value in _states(holder).items():
        if isinstance(value, dict):
            key.append((name, *[(place, arguments.add(own)) for place, own in value.items()]))
        else:
            key.append((name, _form(value, arguments) if name in bound else arguments.add(value)))
    return tuple(key)


def holders_in(values: Iterable[Any], depth: int = 0) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, EncoderDecoderCache):
            found += holders_in(vars(value).values(), depth + 1)
        elif isinstance(value, Cache):
            found += [own for own in (value, *getattr(value, "layers", ())) if type(own) in HOLDERS]
        elif isinstance(value, tuple | list | dict) and depth < MOST_DEPTH:
            found += holders_in(value.values() if isinstance(value, dict) else value, depth + 1)
    return found


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict | list):
        value = copy.copy(value)
        for place in value if isinstance(value, dict) else range(len(value)):
            value[place] = _mapped(function, value[place])
    elif type(value) is tuple:
        value = tuple(_mapped(function, own) for own in value)
    return function(value) if isinstance(value, Tensor) else value


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not isinstance(a, dict | list | tuple):
        return a is b
    if isinstance(a, dict):
        return [*a] == [*b] and all(map(_is_same, a.values(), b.values()))
    return len(a) == len(b) and all(map(_is_same, a, b))


class _Copies:
    def __init__(self, trace: tracer.Tracer) -> None:
        self.trace = trace
        self.copies: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}

    def copy(self, state: Tensor) -> Tensor:
        if id(state) not in self.copies:
            own = self.copies[id(state)] = state.clone()
            self.originals[id(own)] = state
        return self.copies[id(state)]

    def original(self, tensor: Tensor) -> Tensor:
        return self.originals.get(id(tensor), tensor)

    def writes(self) -> list[_Write]:
        """Those that the program does not make itself. Its own may be repeated, so they are made now."""
        left = []
        for own in filter(private.version, self.copies.values()):
            state = self.original(own)
            if self.trace.is_written_in_place(state, own):
                with torch.inference_mode(state.is_inference()):
                    state.copy_(own)
            else:
                left.append((state, own))
        return left


def on_copies(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, list[_Change], list[_Write]]:
    trace = tracer.current()
    if not trace:
        return function(*args, **kwargs), [], []
    with tracer.unrecorded():
        holders = [*{id(holder): holder for holder in holders_in((*args, *kwargs.values()))}.values()]
    copies, olds = _Copies(trace), [*map(_states, holders)]
    befores = [old | _read(trace, holder) for holder, old in zip(holders, olds, strict=True)]
    try:
        for holder, before in zip(holders, befores, strict=True):
            vars(holder).update(_mapped(copies.copy, before))
        result = function(*args, **kwargs)
    finally:
        afters = [*map(_states, holders)]
        for holder, old, after in zip(holders, olds, afters, strict=True):
            for name in after.keys() - old.keys():
                del vars(holder)[name]
            vars(holder).update(old)
    with tracer.unrecorded():
        changes = [
            (holder, name, value)
            for holder, before, after in zip(holders, befores, afters, strict=True)
            for name, value in (dict.fromkeys(before, _ABSENT) | _mapped(copies.original, after)).items()
            if not _is_same(before.get(name, _ABSENT), value)
        ]
        writes = copies.writes()
        for holder, name, value in filter(_is_count, changes):
            trace.commit(holder, _set, name, value)
        return result, [change for change in changes if not _is_count(change)], writes


def _is_count(change: _Change) -> bool:
    """In the result, it would be fixed at this call's value."""
    return type(change[2]) is TracedInt and not isinstance(change[0], Cache)


@storable
def _set(layer: Any, name: str, count: int) -> None:
    vars(layer)[name] = count


def _read(trace: tracer.Tracer, holder: Any) -> dict[str, Any]:
    names = _bound_names(holder)
    return dict(zip(names, trace.read(holder, _bound), strict=True)) if names else {}


def apply(changes: list[_Change], writes: list[_Write]) -> None:
    with torch.no_grad():
        for state, values in writes:
            state.copy_(values)
    for holder, name, value in changes:
        table: Any = vars(holder)
        old = table.get(name)
        if type(value) is bytes:
            del table[name]
        elif isinstance(old, dict | list) and type(old) is type(value):
            old.clear()
            (old.update if isinstance(old, dict) else old.extend)(value)
        else:
            table[name] = value

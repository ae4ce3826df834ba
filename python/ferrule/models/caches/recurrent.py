"""A cache's recurrent layers under a trace: their states are arguments, and the new ones results.

So a call that fails, or that must start again, leaves them as they were."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ferrule._capture import tracer
from ferrule._capture.arguments import Arguments
from ferrule._capture.nodes import Unfit
from ferrule._torch import private

_LAYER: Any = getattr(cache_utils, "LinearAttentionLayer", None)
_Place = tuple[str, Any]  # an attribute, and a key if that is a dict
# A layer's index, a place in it, its new value, and whether that was written into the tensor there.
_Change = tuple[int, str, Any, Any, bool]


def is_recurrent(layer: Any) -> bool:
    return type(layer) is _LAYER


def _items(layer: Any) -> dict[_Place, Any]:
    items: dict[_Place, Any] = {}
    for name, value in vars(layer).items():
        if type(value) is dict:
            items.update(((name, key), own) for key, own in value.items())
        else:
            items[name, None] = value
    return items


def key_of(layer: Any, arguments: Arguments) -> Hashable:
    """A call that changes the layer itself then changes an argument."""
    if getattr(layer, "record_past", False):
        raise Unfit("its cache records the past of a recurrent state")
    return tuple([(place, arguments.add(value)) for place, value in _items(layer).items()])


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(own) for key, own in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def _changes(index: int, before: dict[_Place, Any], layer: Any) -> list[_Change]:
    with tracer.unrecorded():
        return [
            (index, *place, value, value is before.get(place))
            for place, value in _items(layer).items()
            if place not in before
            or value is not before[place]
            or (isinstance(value, Tensor) and private.version(value))
        ]


def layers_in(values: Sequence[Any]) -> list[Any] | None:
    """Those of the first cache that has a recurrent one."""
    caches = (value.layers for value in values if isinstance(value, cache_utils.DynamicCache))
    return next((layers for layers in caches if any(map(is_recurrent, layers))), None)


def on_copies(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, list[_Change]]:
    layers = layers_in([*args, *kwargs.values()])
    if not (layers and tracer.current()):
        return function(*args, **kwargs), []
    own = {index: layer for index, layer in enumerate(layers) if is_recurrent(layer)}
    copies = {index: _LAYER.__new__(_LAYER) for index in own}
    for index, layer in own.items():
        vars(copies[index]).update(_copied(vars(layer)))
    before = {index: _items(layer) for index, layer in copies.items()}
    try:
        for index, layer in copies.items():
            layers[index] = layer
        result = function(*args, **kwargs)
    finally:
        for index, layer in own.items():
            layers[index] = layer
    return result, [change for index in own for change in _changes(index, before[index], copies[index])]


def apply(layers: list[Any], changes: list[_Change]) -> None:
    for index, name, key, value, is_written in changes:
        holder, place = (vars(layers[index]), name) if key is None else (vars(layers[index])[name], key)
        if is_written:
            with torch.no_grad():
                holder[place].copy_(value)
        else:
            holder[place] = value

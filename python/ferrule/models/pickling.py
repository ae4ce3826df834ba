"""How models and caches are pickled and copied.

A pickle holds stock objects and plain data, and names nothing of ours but `ferrule.models._rebuild`. What
`accelerate` put in a module is left out, and is put in again by the release that loads it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ferrule._torch import private
from ferrule.models import adapters, conversion, parallel
from ferrule.models.caches import preallocated
from ferrule.models.caches.buffer import KVBuffer, Storage
from ferrule.models.forward import CapturedForward
from ferrule.models.loading import own_format
from ferrule.models.method import Method, replaces
from ferrule.models.settings import Settings
from ferrule.models.weights import convolutions, experts, layers, packed

# Pickles hold the names in these tables, the roles of `conversion`, and the fields of the classes. To
# change one, raise the version, and have `_rebuild` convert the earlier ones.
VERSION = 1
_LAYERS: dict[str, type] = {
    "linear": layers.PackedLinear,
    "conv1d": layers.PackedConv1D,
    "convolution 1d": convolutions.PackedConv1d,
    "convolution 2d": convolutions.PackedConv2d,
    "embedding": layers.PackedEmbedding,
    "experts": experts.PackedExperts,
    "summed": parallel._Summed,
    "split": parallel._Split,
    "gathered": parallel._Gathered,
    "sharded": parallel._Sharded,
    "summed linear": parallel.SummedLinear,
    "split linear": parallel.SplitLinear,
    "gathered linear": parallel.GatheredLinear,
    "sharded embedding": parallel.ShardedEmbedding,
}
_FORWARDS: dict[str, Any] = {"captured": CapturedForward, "lora": adapters.MixedForward}
_VALUES: dict[str, type] = {
    "settings": Settings,
    "cache": preallocated.PreallocatedCache,
    "cache layer": preallocated.PreallocatedLayer,
    "sliding cache layer": preallocated.SlidingLayer,
    **preallocated.WITH_STATES,
    "cache rows": KVBuffer,
    "cache storage": Storage,
    "quantization config": own_format.FerruleConfig,
    "quantizer": own_format.FerruleQuantizer,
}
_NAMES = {kind: name for table in (_LAYERS, _FORWARDS, _VALUES) for name, kind in table.items()}


class Parts(NamedTuple):
    """What a module has beyond a stock one's state."""

    kind: Any  # as `_name_of` gives it
    weights: dict[str, dict[str, Any]]  # the fields of each packed weight
    forward: str | None
    roles: dict[str, tuple[Any, ...]]


def _name_of(kind: type) -> Any:
    """Others' classes stand for themselves, and a derived class is its bases."""
    return tuple(map(_name_of, kind.__bases__)) if layers.is_derived(kind) else _NAMES.get(kind, kind)


def _class_of(name: Any) -> Any:
    return layers.derived_class(*map(_class_of, name)) if isinstance(name, tuple) else _LAYERS.get(name, name)


def is_ours(value: Any) -> bool:
    function = value.func if isinstance(value, functools.partial) else value
    return str(getattr(function, "__module__", "")).startswith("ferrule.models.")


def stock_class(kind: type) -> Any:
    return next(base for base in kind.__mro__ if not (is_ours(base) or layers.is_derived(base)))


def take_apart(module: nn.Module, weights: Mapping[str, Mapping[str, Any]]) -> tuple[nn.Module, Parts]:
    """Gives a stock module with the rest of its state. `module` does not change."""
    stock = object.__new__(stock_class(type(module)))
    state, forward = vars(stock), _NAMES.get(type(vars(module).get("forward")))
    state.update(vars(module))
    for name, value in vars(module).items():
        if callable(value) and is_ours(value) and hasattr(type(module), name):
            del state[name]
    for name in ("_cached_continuous_batching_manager", "ferrule_manager", "packed_parameters"):
        state.pop(name, None)
    private.drop_hooks(stock, is_ours)
    if weights:
        private.copy_tables(stock)
    for name in weights:
        private.module_tables(stock)[1][name] = None
        for field in ("packed", "input_scales", "input_order"):
            for buffer in {field, f"{field}_{name}"} & {*private.module_tables(stock)[2]}:
                delattr(stock, buffer)
        for field in (
            ("facts",) if "facts" in state else ("outputs", "inputs", "dtype", "format", "packed_kernel")
        ):
            state.pop(field, None)
    own = {name: dict(fields) for name, fields in weights.items()}
    return stock, Parts(_name_of(type(module)), own, forward, dict(state.pop("ferrule_roles", {})))


def put_together(module: nn.Module, parts: Parts) -> None:
    """Of a stock module, whose own methods and hooks keep their effect."""
    kind = _class_of(parts.kind)
    own = {name: value for name, value in vars(module).items() if callable(value)}
    with private.hooks_added_first(module):
        for name, fields in parts.weights.items():
            packed.install([(module, kind)], name, packed.PackedWeight(**fields))
        module.__class__ = kind
        if isinstance(module, packed.PackedModule):  # whose weights may all have been replaced
            vars(module).setdefault("packed_parameters", {})
        if parts.forward:
            vars(module)["forward"] = _FORWARDS[parts.forward](module)
        for role, facts in parts.roles.items():
            conversion.give_role(module, role, *facts)
    conversion.make_picklable(module)
    vars(module).update(own)


@replaces("__reduce_ex__")
def _reduce_module(module: nn.Module, protocol: int) -> Any:
    weights = {}
    if isinstance(module, packed.PackedModule):
        weights = {name: module.packed_weight(name)._asdict() for name in module.packed_names()}
    stock, parts = take_apart(module, weights)
    reduced: Any = stock.__reduce_ex__(max(protocol, 2))
    make, arguments, state = [*reduced, None][:3]
    return _rebuild, (VERSION, "module", make, arguments), (state, parts._asdict())


def _set_state(module: nn.Module, whole: tuple[Any, dict[str, Any]]) -> None:
    del vars(module)["__setstate__"]
    if whole[0] is not None:
        module.__setstate__(whole[0])
    put_together(module, Parts(**whole[1]))


def _reduce_value(value: Any, protocol: int) -> Any:
    name = _name_of(type(value))
    if isinstance(value, Settings | Storage):
        return _rebuild, (VERSION, "record", name, value._asdict())
    return _rebuild, (VERSION, "object", name), vars(value)


def _reduce_parameter(parameter: packed.PackedParameter, protocol: int) -> Any:
    """For one that is held apart from its module, as in a list."""
    return _rebuild, (VERSION, "weight", parameter.source.weight._asdict())


def _reduce_method(method: Any, protocol: int) -> Any:
    """For one that is held apart from its module, as by a wrapper."""
    if name := _NAMES.get(type(method)):
        return _rebuild, (VERSION, "forward", name, method.layer if name == "lora" else method.model)
    return _rebuild, (VERSION, "method", method.model, method.__name__)


def _rebuild(version: int, what: str, *parts: Any) -> Any:
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"this Ferrule reads pickles of versions up to {VERSION}, but this one has version {version}; "
            "upgrade Ferrule"
        )
    if what == "module":
        # Its state comes later, since that may refer to the module.
        module = parts[0](*parts[1])
        vars(module)["__setstate__"] = functools.partial(_set_state, module)
        return module
    if what == "forward":
        return _FORWARDS[parts[0]](parts[1])
    if what == "weight":
        return packed.packed_parameter(packed.PackedWeight(**parts[0]))
    if what == "method":
        return Method(*parts)
    kind = _VALUES.get(parts[0], parts[0])
    return kind(**parts[1]) if what == "record" else object.__new__(kind)


_rebuild.__module__ = "ferrule.models"  # so that this file can move too

_kind: Any
for _kinds, _reduce in (
    (_LAYERS.values(), _reduce_module),
    (_VALUES.values(), _reduce_value),
    ([Method, *_FORWARDS.values()], _reduce_method),
    ([packed.PackedParameter], _reduce_parameter),
):
    for _kind in _kinds:
        _kind.__reduce_ex__ = _reduce

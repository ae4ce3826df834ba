"""Opens the pickles of 0.1.0 and 0.2.0, which name our classes and functions by where they then were.

Each module that they changed is taken apart, and put together as `pickling` does it."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule._torch import private
from ferrule.models import (
    adapters,
    attention,
    conversion,
    forward,
    loading,
    parallel,
    pickling,
    saving,
    summary,
)
from ferrule.models.cache_trial import try_storages
from ferrule.models.caches import preallocated
from ferrule.models.caches.buffer import KVBuffer, Storage
from ferrule.models.loading import own_format
from ferrule.models.method import Method
from ferrule.models.settings import DTYPES, Settings
from ferrule.models.weights import experts, formats, layers, packed
from ferrule.models.weights.view import WeightView


def _dropped(*args: Any, **kwargs: Any) -> None:
    """Stands for what `_reassemble` replaces."""


def _new_derived(bases: tuple[type, ...]) -> Any:
    return object.__new__(layers.derived_class(*bases))


def _normalize(norm: Any, hidden_states: Tensor) -> Any:
    return type(norm).forward(norm, hidden_states)


# Every name that those pickles can hold, and what it means today. A move changes only the value.
NAMES: dict[str, dict[str, Any]] = {
    "_capture.captured": {"Captured": _dropped},
    "models.adapters": {"MixedForward": adapters.MixedForward},
    "models.cache": {
        "PreallocatedCache": preallocated.PreallocatedCache,
        "PreallocatedLayer": preallocated.PreallocatedLayer,
        "Room": KVBuffer,
        "SlidingLayer": preallocated.SlidingLayer,
    },
    "models.caches.preallocated": {"PreallocatedCache": preallocated.PreallocatedCache},  # the class itself
    "models.conversion": {
        "Settings": Settings,
        "_before_forward": _dropped,
        "_convert": conversion._convert,
        "_count_parameters": _dropped,
        "_keep_ties": _dropped,
        "_refuse_saving": conversion._refuse_saving,
        "_start_batching": _dropped,
        "_tie_in_state": _dropped,
        "_train": conversion._train,
        "accelerate": conversion.accelerate,
    },
    "models.experts": {"PackedExperts": experts.PackedExperts},
    "models.forward": {"CapturedForward": forward.CapturedForward},
    "models.fused": {"FusedForward": forward.CapturedForward},
    "models.layers": {
        "PackedConv1D": layers.PackedConv1D,
        "PackedEmbedding": layers.PackedEmbedding,
        "PackedLinear": layers.PackedLinear,
        "_load_weight": _dropped,
        "_new_derived": _new_derived,
        "_save_weight": _dropped,
    },
    "models.loading": {"from_pretrained": loading.from_pretrained},
    "models.method": {"Method": Method},
    "models.old_pickles": {"FusedForward": forward.CapturedForward, "_normalize": _normalize},
    "models.packed": {
        "PackedWeight": packed.PackedWeight,
        "load_weights": _dropped,
        "save_weights": _dropped,
    },
    "models.parallel": {
        "GatheredLinear": parallel.GatheredLinear,
        "ShardedEmbedding": parallel.ShardedEmbedding,
        "SummedLinear": parallel.SummedLinear,
        "_Gathered": parallel._Gathered,
        "_Sharded": parallel._Sharded,
        "_Summed": parallel._Summed,
    },
    "models.plan": {"_normalize": _normalize},
    "models.quantizer": {
        "FerruleConfig": own_format.FerruleConfig,
        "FerruleQuantizer": own_format.FerruleQuantizer,
    },
    "models.room": {"Room": KVBuffer, "Storage": Storage},
    "models.saving": {"save": saving.save},
    "models.settings": {"Settings": Settings},
    "models.stepping": {"_forward": _dropped, "_generate": _dropped, "_prepare_inputs": _dropped},
    "models.summary": {"describe": summary.describe},
    "models.weight_view": {"WeightView": WeightView},
}


def _weights_of(layer: nn.Module) -> dict[str, dict[str, Any]]:
    state, buffers = vars(layer), private.module_tables(layer)[2]
    if "facts" in state:
        return {
            name: dict(zip(("format", "outputs", "inputs", "dtype"), facts, strict=True))
            | {"data": buffers[f"packed_{name}"], "input_scales": buffers[f"input_scales_{name}"]}
            | {"transposed": layer.is_transposed}
            for name, facts in state["facts"].items()
        }
    fields = {name: state.get(name) for name in ("format", "outputs", "inputs", "dtype")}
    fields |= {name: buffers.get(name) for name in ("input_scales", "input_order")}
    return {"weight": fields | {"data": buffers["packed"], "transposed": layer.transposed}}


def _reassemble(module: nn.Module, roles: dict[str, tuple[Any, ...]]) -> None:
    weights = _weights_of(module) if isinstance(module, packed.PackedModule) else {}
    for fields in weights.values():  # layout 1 had no names
        fields["format"] = fields["format"] or formats.of_dtype(fields["data"].dtype)
    stock, parts = pickling.take_apart(module, weights)
    module.__class__, module.__dict__ = type(stock), vars(stock)
    pickling.put_together(module, parts._replace(roles=parts.roles | roles))


def _roles_of(module: nn.Module, before: Any) -> dict[str, tuple[Any, ...]]:
    """Each is told by what the release installed for it."""
    state, roles = vars(module), dict[str, tuple[Any, ...]]()
    for hook in (before, *private.forward_hooks(module)[1].values()):
        if isinstance(hook, functools.partial) and pickling.is_ours(hook):
            roles["cache"] = hook.args[:1]
    saver = state.get("save_pretrained")
    if isinstance(saver, functools.partial) and pickling.is_ours(saver):
        roles["saving"] = saver.args[1:] if saver.func is saving.save else (Settings(None, None, True),)
    if "ferrule_settings" in state:
        roles |= {"model": (), "state": ()} if isinstance(module, PreTrainedModel) else {"state": ()}
    if pickling.is_ours(state.get("_apply")):
        roles["frozen"] = state["_apply"].args[1:]
    return roles


def _upgrade_first_release(model: Any) -> None:
    """It fused Llama's layers in place of capturing them, could not save, and had int8 only in layout 1."""
    settings = model.ferrule_settings
    model.ferrule_settings = settings = settings._replace(
        activations="int16" if settings.weights == "int8" else None
    )
    for module in model.modules():
        if isinstance(own := vars(module).get("forward"), functools.partial) and pickling.is_ours(own):
            del vars(module)["forward"]
    forward.install(model, adapters.adapter_modules(model))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            roles = _roles_of(module, None) | {"cache": (DTYPES.get(settings.kv_cache),)}
            if "save_pretrained" in vars(module):
                roles["saving"] = (settings,)
            vars(module)["ferrule_cache"] = {}
            _reassemble(module, roles)
        conversion.make_picklable(module)


def _centre_keys(model: Any) -> None:
    """Those releases centred an int8 cache's keys on each prompt's mean, and stored no good centre."""
    settings = vars(model).get("ferrule_settings")
    if (
        isinstance(model, PreTrainedModel)
        and settings
        and settings.kv_cache == "int8"
        and not settings.tensor_parallel
    ):
        storages = try_storages(model, torch.int8)
        attention.choose(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module)["ferrule_cache"] = storages


def _set_module(module: nn.Module, state: dict[str, Any], before: Any = None) -> None:
    vars(module).pop("__setstate__", None)
    pickling.stock_class(type(module)).__setstate__(module, state)
    if isinstance(module, PreTrainedModel) and "ferrule_settings" in state and "ferrule_cache" not in state:
        _upgrade_first_release(module)
    else:
        _reassemble(module, _roles_of(module, before))
    _centre_keys(module)


def _set_method(method: Any, state: dict[str, Any]) -> None:
    """A method is read before its module's state is, which is the chance to upgrade the module."""
    module, name = state["model" if "model" in state else "layer"], state.get("__name__")
    if type(method) is Method and name != "forward":
        Method.__init__(method, module, str(name))
    else:
        method.__class__ = forward.CapturedForward if name else adapters.MixedForward
        type(method).__init__(method, module)
    if not vars(module) or ("__setstate__" in vars(module) and state.get("before")):
        vars(module)["__setstate__"] = functools.partial(_set_module, module, before=state.get("before"))


def _set_view(view: Tensor, state: dict[str, Any]) -> None:
    """A layer's `weight` that was pickled by itself becomes a plain tensor."""
    torch.utils.swap_tensors(view, state["read"]())


def _set_cache_layer(layer: preallocated.PreallocatedLayer, state: dict[str, Any]) -> None:
    vars(layer).update({"buffer" if name == "room" else name: value for name, value in state.items()})


def _unpack(layer: layers.Packed) -> Tensor:
    return packed.PackedWeight(**_weights_of(layer)["weight"]).unpack()


def _module_named(path: str) -> types.ModuleType:
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != path:
            raise
        return sys.modules.setdefault(path, types.ModuleType(path))


def _under_old_name(module: types.ModuleType, name: str, value: Any) -> Any:
    """A wrapper such as PEFT's is not taken apart, so it is pickled again with the functions that it has."""
    if not (name.startswith("_") and isinstance(value, types.FunctionType)):
        return value

    def function(*args: Any, **kwargs: Any) -> Any:
        return value(*args, **kwargs)

    function.__module__, function.__name__, function.__qualname__ = module.__name__, name, name
    return function


for _path, _names in NAMES.items():
    _module = _module_named(f"ferrule.{_path}")
    for _name, _value in _names.items():
        vars(_module).setdefault(_name, _under_old_name(_module, _name, _value))

# Today's pickles and copies need none of these.
for _kind, _name, _value in (
    (packed.PackedModule, "__setstate__", _set_module),
    (Method, "__setstate__", _set_method),
    (adapters.MixedForward, "__setstate__", _set_method),
    (WeightView, "__setstate__", _set_view),
    (preallocated.PreallocatedLayer, "__setstate__", _set_cache_layer),
    (layers.Packed, "unpack", _unpack),
):
    setattr(_kind, _name, _value)

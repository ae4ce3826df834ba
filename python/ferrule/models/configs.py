"""A model's config. transformers keeps the choice of attention and experts there, and others may share it."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ferrule._capture import heap
from ferrule.models import private


def _configs_in(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if isinstance(value, PretrainedConfig)}


@functools.cache
def _with_slots(kind: type, names: tuple[str, ...]) -> type:
    """Its copies are of `kind` again."""

    def reduce(config: Any, protocol: int) -> Any:
        own = {name: getattr(config, name) for name in names if hasattr(config, name)}
        return object.__new__, (kind,), vars(config) | own

    members = {"__slots__": names, "__module__": kind.__module__, "__reduce_ex__": reduce}
    derived: Any = type(kind.__name__, (kind,), members)
    derived.__init__ = kind.__init__  # type: ignore[misc]
    return derived


def _twin(config: Any, twins: dict[int, Any]) -> Any:
    """It has the same `__dict__`, so that each follows edits of the other, and its own choices in slots."""
    if id(config) not in twins:
        own = {name: getattr(config, name, None) for name in private.CHOICES}
        own |= {name: _twin(part, twins) for name, part in _configs_in(config).items()}
        twin: Any = object.__new__(_with_slots(config.__class__, (*own,)))
        twins[id(config)] = twin
        for name, value in {"__dict__": vars(config), **own}.items():
            object.__setattr__(twin, name, value)
    return twins[id(config)]


def _is_shared(modules: list[nn.Module]) -> bool:
    """The search takes long, so it is left out where the model itself has every reference."""
    configs = {id(config): config for module in modules for config in _configs_in(module).values()}
    held = [id(part) for holder in (*modules, *configs.values()) for part in _configs_in(holder).values()]
    # Two more references are those of `configs` and of the argument.
    if all(sys.getrefcount(configs[key]) <= held.count(key) + 2 for key in configs):
        return False
    models = {value for value in heap.objects() if issubclass(type(value), PreTrainedModel)} - {*modules}
    return any(id(vars(model).get("config")) in configs for model in models)


def separate_configs(model: nn.Module) -> None:
    modules, twins = list(model.modules()), dict[int, Any]()
    if _is_shared(modules):
        places = [(module, *pair) for module in modules for pair in _configs_in(module).items()]
        for module, name, config in places:
            vars(module)[name] = _twin(config, twins)


@functools.cache
def _ignores_is_decoder(kind: type) -> bool:
    modules = {base.__module__ for base in kind.__mro__ if base.__module__.startswith("transformers.models.")}
    sources = [inspect.getsource(sys.modules[name]) for name in modules]
    return bool(sources) and not any(re.search(r"(?m)^(?! *>>>).*\bis_decoder\b", text) for text in sources)


def is_decoder(kind: type, config: Any) -> bool:
    """Some causal models, such as GPT-NeoX, have `is_decoder=False` and never read it."""
    return getattr(config, "is_decoder", True) or _ignores_is_decoder(kind)

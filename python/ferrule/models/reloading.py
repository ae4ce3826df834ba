"""After a model's `load_state_dict`, measures again what `accelerate` measured of its earlier weights."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.overrides import BaseTorchFunctionMode
from transformers import PreTrainedModel

from ferrule.models import attention
from ferrule.models.cache_trial import try_storages
from ferrule.models.settings import DTYPES
from ferrule.models.weights.convert import round_again
from ferrule.models.weights.packed import Load, PackedParameter, Slot


def outermost_models(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return list({model: None for child in module.children() for model in outermost_models(child)})


def _slots(model: nn.Module) -> list[Slot]:
    return [parameter.source for parameter in model.parameters() if type(parameter) is PackedParameter]


def _begin(model: nn.Module, *args: Any) -> None:
    """Each weight is still rounded as it comes, so that a load which stops midway loses none."""
    for slot in _slots(model):
        slot.load = Load()


def _try_cache_again(model: Any) -> None:
    with BaseTorchFunctionMode():  # no program runs under a mode, and the trial must see each layer
        storages = try_storages(model, DTYPES[model.ferrule_settings.kv_cache])
    attention.choose(model)
    for part in model.modules():
        if "ferrule_cache" in vars(part):
            vars(part)["ferrule_cache"] = storages


def _finish(model: nn.Module, keys: Any) -> None:
    loads = {slot: slot.load for slot in _slots(model) if slot.load}
    for slot in loads:
        slot.load = None
    # Ranks must run together, and another may have nothing to measure.
    parts = [
        part
        for part in outermost_models(model)
        if hasattr(part, "ferrule_settings") and not part.ferrule_settings.tensor_parallel
    ]
    if uncalibrated := {slot: load.uncalibrated for slot, load in loads.items() if load.uncalibrated}:
        round_again(model, parts, uncalibrated)
    for part in parts if any(load.has_changed for load in loads.values()) else ():
        if part.ferrule_settings.kv_cache and attention.is_installed(part):
            _try_cache_again(part)


def install(model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_begin)
    model.register_load_state_dict_post_hook(_finish)

"""transformers models on Ferrule's operators."""

from __future__ import annotations

import copy
import functools
from typing import Any, TypeVar

import torch

try:
    from transformers import PretrainedConfig, PreTrainedModel
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ferrule.accelerate needs transformers; install Ferrule's `models` extra"
    ) from error

from ferrule.models import attention
from ferrule.models.cache import PreallocatedCache, adopt_caches

__all__ = ["PreallocatedCache", "accelerate"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _train(model: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    if mode:
        raise RuntimeError("an accelerated model is for inference only; load it again to train it")
    return type(model).train(model, False)


def _own_config(model: torch.nn.Module) -> None:
    """The attention implementation is a setting of the config, which other models may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PretrainedConfig):
            vars(module)["config"] = copy.deepcopy(module.config, copies)


def accelerate(model: _Model, weights: str | None = None, kv_cache: str | None = None) -> _Model:
    """Change a transformers model in place to use Ferrule's attention and a preallocated cache. Returns it.

    The model becomes inference-only: its parameters are frozen, and train() raises.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"accelerate: model must be a transformers PreTrainedModel, got {type(model).__name__}"
        )
    for name, value in (("weights", weights), ("kv_cache", kv_cache)):
        if value is not None:
            raise ValueError(f"accelerate: {name} must be None, which keeps the model's dtype; got {value!r}")
    if model.dtype not in (torch.float32, torch.bfloat16, torch.float16) or model.device.type != "cpu":
        raise ValueError(
            f"accelerate: the model must be float32, bfloat16 or float16 on the CPU, got {model.dtype} on "
            f"{model.device}"
        )
    if "train" in vars(model):
        return model
    if not attention.can_serve(model):
        raise ValueError(f"accelerate: {type(model).__name__} does not let its attention be replaced")
    _own_config(model)
    model.set_attn_implementation(attention.NAME)
    model.requires_grad_(False).train(False)
    own: Any = model
    own.train = functools.partial(_train, model)
    model.base_model.register_forward_pre_hook(adopt_caches, with_kwargs=True)
    return model

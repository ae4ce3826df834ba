"""`accelerate`, and the guards that keep an accelerated model from going wrong in silence."""

from __future__ import annotations

import ctypes
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ferrule._torch import private
from ferrule.models import adapters, attention, fused, layers, parallel, stepping
from ferrule.models.cache import adopt
from ferrule.models.method import Method
from ferrule.models.plan import FAMILIES, is_stock, replace_norms
from ferrule.models.summary import describe

_Model = TypeVar("_Model", bound=nn.Module)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CHOICES = {"int8": torch.int8, "bfloat16": torch.bfloat16, "float16": torch.float16}
_log = logging.getLogger("ferrule")


class Settings(NamedTuple):
    weights: str | None
    kv_cache: str | None
    tensor_parallel: bool


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    if mode:
        raise RuntimeError("an accelerated model is for inference only; load it again to train it")
    return type(model).train(model, False)


def _convert(
    model: nn.Module, dtype: torch.dtype, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    probe = torch.zeros(1, dtype=dtype)
    if change(probe) is not probe:
        raise RuntimeError("an accelerated model keeps its dtype and device; convert it before accelerate")
    return model


def _refuse_saving(reason: str, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"this model cannot be saved, since {reason}; save it before accelerate")


def _keep_ties(model: Any, *args: Any, **kwargs: Any) -> None:
    """Weights that were tied share one packed tensor, and no others can be tied now."""


def _count_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    packed = [
        module for module in model.modules() if isinstance(module, layers.Packed) and not only_trainable
    ]
    sizes = {id(layer.packed): layer.outputs * layer.inputs for layer in packed}
    left_out = {
        id(layer.packed) for layer in packed if exclude_embeddings and isinstance(layer, nn.Embedding)
    }
    return type(model).num_parameters(model, only_trainable, exclude_embeddings) + sum(
        sizes[key] for key in sizes.keys() - left_out
    )


def _before_forward(
    storage: torch.dtype | None, depth: int, model: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    if torch.compiler.is_compiling():
        return
    # A model may go back to its own attention, as Whisper does for timestamps. That takes only its own dtype.
    ours = attention.is_installed(model)
    if ours and kwargs.get("output_attentions", model.config.output_attentions):
        raise ValueError(
            "Ferrule's attention cannot honour output_attentions; use a model that was not accelerated"
        )
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) if args[1:] else {}
    given |= kwargs
    mask = given.get("decoder_attention_mask" if "decoder_input_ids" in given else "attention_mask")
    for value in given.values():
        if isinstance(value, Cache):
            adopt(value, storage if ours else None, depth, mask)


def _tie_in_state(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Each layer unpacked its own copy, but a checkpoint tells tied weights by their address."""
    first: dict[int, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        key = f"{prefix}{name}.weight"
        if isinstance(module, layers.Packed) and key in state:
            state[key] = first.setdefault(id(module.packed), state[key])


def _release_originals(model: nn.Module) -> None:
    """What is left may be a view that keeps a whole checkpoint mapped, and malloc holds on to the rest."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def _check(model: Any, settings: Settings) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "accelerate: model must be a transformers PreTrainedModel or a PeftModel, "
            f"got {type(model).__name__}"
        )
    for name, value in (("weights", settings.weights), ("kv_cache", settings.kv_cache)):
        if value not in (None, *_CHOICES):
            raise ValueError(
                f"accelerate: {name} must be None or one of {', '.join(map(repr, _CHOICES))}; got {value!r}"
            )
    if model.dtype not in _FLOATS or not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError(
            f"accelerate: the model must be float32, bfloat16 or float16 on the CPU, got {model.dtype} on "
            f"{' and '.join(sorted({str(parameter.device) for parameter in model.parameters()}))}"
        )
    if settings.kv_cache and not attention.can_serve(model):
        raise ValueError(
            f"accelerate: kv_cache must be None, since {type(model).__name__} does not let its attention "
            "be replaced"
        )
    if settings.tensor_parallel and not is_stock(model.base_model, "Model"):
        raise ValueError(
            f"accelerate: tensor_parallel needs one of {', '.join(FAMILIES.values())}, "
            f"got {type(model).__name__}"
        )


def _token_table(model: Any) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def _convert_model(model: Any, settings: Settings, group: Any) -> None:
    sharding = parallel.Sharding(model, group) if settings.tensor_parallel else None
    dtype, weights, storage = (
        model.dtype,
        _CHOICES.get(settings.weights or ""),
        _CHOICES.get(settings.kv_cache or ""),
    )
    parts: list[Any] = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if attention.can_serve(model):
        attention.install(model)
        for part in [part for part in parts if part is not model or part.base_model is part]:
            depth = getattr(part.config.get_text_config(decoder=True), "num_hidden_layers", 0)
            part.register_forward_pre_hook(
                functools.partial(_before_forward, storage, depth), with_kwargs=True
            )
    if sharding:
        sharding.cut()
    kept = adapters.adapter_modules(model)
    altered = sharding is not None or weights not in (None, dtype)
    tokens = _token_table(model) if altered else None
    layers.pack_layers([module for module in model.modules() if module not in kept], weights, tokens)
    if sharding:
        sharding.join()
    _release_originals(model)

    base = model.base_model
    replace_norms(model)
    if is_stock(base, "Model") and "forward" not in vars(base):
        vars(base)["forward"] = fused.FusedForward(base, storage)
        stepping.install(model)
    model.register_state_dict_post_hook(_tie_in_state)
    if altered:
        reason = (
            "each rank has only a part of it"
            if sharding
            else f"its weights were rounded to {settings.weights}"
        )
        for part in parts:
            part.save_pretrained = functools.partial(_refuse_saving, reason)
    model.tie_weights = Method(model, "tie_weights", _keep_ties)
    model.num_parameters = Method(model, "num_parameters", _count_parameters)
    model.ferrule_settings = settings


def accelerate(
    model: _Model, weights: str | None = None, kv_cache: str | None = None, *, tensor_parallel: Any = False
) -> _Model:
    """Change a transformers or PEFT model in place to run on Ferrule's operators, and return it.

    The model becomes inference-only: its parameters are frozen, and train() raises. `ferrule.describe`
    tells what was replaced.

    weights, kv_cache: "int8", "bfloat16" or "float16"; None keeps the model's dtype.
    tensor_parallel: True or a process group, to share the model among the ranks of torch.distributed.
    """
    inner, settings = adapters.wrapped_model(model), Settings(weights, kv_cache, bool(tensor_parallel))
    earlier = getattr(inner, "ferrule_settings", None)
    if earlier is None:
        _check(inner, settings)
        _convert_model(inner, settings, tensor_parallel)
    elif settings not in (earlier, Settings(None, None, False)):
        raise ValueError(f"accelerate: the model already has {earlier}; load it again to get {settings}")
    adapters.replace_layers(inner)
    for part in {model, inner}:
        part.requires_grad_(False).train(False)
        vars(part)["train"] = functools.partial(_train, part)
        private.intercept_conversions(part, functools.partial(_convert, part, inner.dtype))
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", describe(model))
    return model

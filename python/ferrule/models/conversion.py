"""`accelerate`, and the guards that keep an accelerated model from going wrong in silence."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel

from ferrule._capture import tracer
from ferrule._torch import private
from ferrule.models import adapters, attention, forward, parallel, reloading, saving
from ferrule.models.cache_trial import try_storages
from ferrule.models.caches.preallocated import KEYWORD, adopt
from ferrule.models.configs import is_decoder, separate_configs
from ferrule.models.generation import drafts, generate, step
from ferrule.models.method import Method, replaces
from ferrule.models.private import HAS_BATCHING
from ferrule.models.reloading import outermost_models
from ferrule.models.settings import DTYPES, Settings, check_settings
from ferrule.models.summary import describe, module_of, unpacked_share
from ferrule.models.weights import convolutions, experts, layers
from ferrule.models.weights.calibration import Calibration
from ferrule.models.weights.convert import MOST_UNPACKED, pack_model
from ferrule.models.weights.deferred import is_rounded
from ferrule.models.weights.packed import FLOATS, held_bytes

_Model = TypeVar("_Model")
_log = logging.getLogger("ferrule")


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


@replaces("init_continuous_batching")
def _start_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not HAS_BATCHING:
        raise ImportError(
            f"continuous batching needs transformers 5.27 or newer, but this is {transformers.__version__}"
        )
    from ferrule.models.generation.manager import manager_of

    return manager_of(model, *args, **kwargs)


@replaces("destroy_cached_continuous_batching_manager")
def _stop_batching(model: Any) -> None:
    if manager := vars(model).get("ferrule_manager"):
        manager.destroy()


@replaces("get_memory_footprint")
def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """A packed weight is a buffer, and always counts."""
    return held_bytes(model)


def _would_make_a_cache(model: Any, given: dict[str, Any]) -> bool:
    """Of the plain kind, which may then be made for it."""
    if any(isinstance(value, Cache) for value in given.values()):
        return False
    config = model.config
    wanted = getattr(config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    is_plain = not config.is_encoder_decoder and "encoder_hidden_states" not in given
    return (
        bool(wanted and is_plain and is_decoder(type(model), config))
        and KEYWORD in inspect.signature(model.forward).parameters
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
    if tracer.current():  # a cache that the call made for itself is adopted at the next
        return
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) if args[1:] else {}
    given |= kwargs
    if storage and ours and not args[1:] and _would_make_a_cache(model, given):
        given[KEYWORD] = kwargs[KEYWORD] = DynamicCache(config=model.config)
    for value in given.values():
        if isinstance(value, Cache):
            adopt(
                value,
                storage if ours else None,
                depth,
                vars(model).get("ferrule_cache") if ours else None,
            )


def _dtype_of(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def _check(model: Any, settings: Settings) -> None:
    if _dtype_of(model) not in FLOATS or not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError(
            f"accelerate: the model must be float32, bfloat16 or float16 on the CPU, got {_dtype_of(model)} "
            f"on {' and '.join(sorted({str(parameter.device) for parameter in model.parameters()}))}"
        )
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"accelerate: the model must be Python code, but {name or 'it'} is TorchScript")
        if getattr(module, "ferrule_settings", settings) != settings:
            raise ValueError(
                f"accelerate: {name} already has {module.ferrule_settings}; load it again to get {settings}"
            )
    models = outermost_models(model)
    if settings.kv_cache and not (models and all(map(attention.can_serve, models))):
        raise ValueError(
            f"accelerate: kv_cache must be None, since {type(model).__name__} does not let its attention "
            "be replaced"
        )


def _token_tables(model: nn.Module) -> list[nn.Module]:
    """Of an unknown module, every embedding."""
    tables = []
    for part in outermost_models(model):
        with contextlib.suppress(NotImplementedError):
            tables.append(part.get_input_embeddings())
    return tables or [module for module in model.modules() if isinstance(module, nn.Embedding)]


def _excluded(outer: nn.Module, inner: nn.Module, patterns: Collection[str]) -> set[nn.Module]:
    names = [*outer.named_modules(remove_duplicate=False), *inner.named_modules(remove_duplicate=False)]
    modules: set[nn.Module] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [module for name, module in names if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not found:
            raise ValueError(f"accelerate: exclude must name modules of the model, but none is {pattern!r}")
        modules.update(part for module in found for part in module.modules())
    return modules


def _is_own_checkpoint(model: Any) -> bool:
    stored = getattr(getattr(model, "config", None), "quantization_config", None)
    return getattr(stored, "quant_method", None) == saving.METHOD


def _adopt_caches(part: Any, storage: torch.dtype | None) -> None:
    depth = getattr(part.config.get_text_config(decoder=True), "num_hidden_layers", 0)
    before = functools.partial(_before_forward, storage, depth)
    if isinstance(part.forward, forward.CapturedForward):
        part.forward.before = before
    else:
        part.register_forward_pre_hook(before, with_kwargs=True)


def _replace_saving(part: Any, settings: Settings) -> None:
    refusal = functools.partial(_refuse_saving, "each rank has only a part of it")
    vars(part)["save_pretrained"] = (
        refusal if settings.tensor_parallel else functools.partial(saving.save, part, settings)
    )


def _replace_methods(model: Any) -> None:
    generate.install(model)
    if model.can_generate() and (attention.is_installed(model) or step.only_recurs(model)):
        for name in ("init_continuous_batching", "destroy_cached_continuous_batching_manager"):
            vars(model)[name] = Method(model, name)
    model.get_memory_footprint = Method(model, "get_memory_footprint")


def _freeze(part: nn.Module, dtype: torch.dtype) -> None:
    vars(part)["train"] = functools.partial(_train, part)
    private.intercept_conversions(part, functools.partial(_convert, part, dtype))


# Every method or hook that a module gets, but for `forward` and those of packed weights, comes from one of
# these. A pickle holds only the roles' names and their plain arguments.
_ROLES: dict[str, Callable[..., None]] = {
    "cache": _adopt_caches,
    "saving": _replace_saving,
    "model": _replace_methods,
    "state": reloading.install,
    "frozen": _freeze,
}


def give_role(module: nn.Module, role: str, *arguments: Any) -> None:
    _ROLES[role](module, *arguments)
    vars(module).setdefault("ferrule_roles", {})[role] = arguments


def make_picklable(module: nn.Module) -> None:
    """A module of a stock class, if it was changed, has `pickling` take it apart."""
    is_run_by_us = isinstance(vars(module).get("forward"), forward.CapturedForward | adapters.MixedForward)
    if is_run_by_us or "ferrule_roles" in vars(module):
        vars(module)["__reduce_ex__"] = Method(module, "__reduce_ex__")


def _warn_of_unpacked(model: nn.Module, weights: str) -> None:
    share = unpacked_share(model, least_rank=2)
    if share > MOST_UNPACKED:
        warnings.warn(
            f"accelerate: {share:.0%} of the weights could not be made {weights}; "
            "ferrule.describe names their layers",
            stacklevel=4,
        )


def _convert_model(
    model: Any, settings: Settings, group: Any, calibration: Calibration, excluded: Collection[nn.Module]
) -> None:
    sharding = parallel.Sharding(model, group) if settings.tensor_parallel else None
    storage = DTYPES.get(settings.kv_cache or "")
    altered = sharding is not None or any(map(is_rounded, model.parameters()))
    altered |= settings.weights is not None and DTYPES.get(settings.weights) != _dtype_of(model)
    kept, models = adapters.adapter_modules(model), outermost_models(model)
    new = [part for part in models if not hasattr(part, "ferrule_settings")]
    served = list(filter(attention.can_serve, new))
    free = [module for module in model.modules() if module not in kept]
    weights = layers.packable_layers(free, _token_tables(model) if altered else [])
    weights += experts.packable_experts(free) + convolutions.packable_convolutions(free)
    weights = [weight for weight in weights if not any(owner in excluded for owner, _ in weight.owners)]
    is_loaded = _is_own_checkpoint(model)
    if is_loaded:  # what was saved as floats had been left so
        weights = [weight for weight in weights if is_rounded(weight.parameter())]
    separate_configs(model)
    pack_model(model, models, weights, settings, calibration, sharding)
    storages = {part: try_storages(part, storage) for part in new}
    forward.install(model, kept)
    for part in served:
        attention.choose(part)
    for outermost in new:
        for part in [module for module in outermost.modules() if isinstance(module, PreTrainedModel)]:
            vars(part)["ferrule_cache"] = storages[outermost]
            give_role(part, "cache", storage)
    for part in {model, *new}:
        give_role(part, "state")
    for part in model.modules() if altered else ():
        if isinstance(part, PreTrainedModel):
            give_role(part, "saving", settings)
    for part in models:
        give_role(part, "model")
    for part in (model, *models):
        part.ferrule_settings = settings
    if settings.weights and altered and not (excluded or is_loaded):
        _warn_of_unpacked(model, settings.weights)


def accelerate(
    model: _Model,
    weights: str | None = None,
    kv_cache: str | None = None,
    *,
    activations: str | None = None,
    calibration: Any = None,
    exclude: Collection[str] = (),
    tensor_parallel: Any = False,
    draft: Any = None,
) -> _Model:
    """Change a module or a pipeline in place to run as programs of Ferrule's operators, and return it.

    The model becomes inference-only: its parameters are frozen, and train() raises. `ferrule.describe`
    tells what was replaced.

    weights: "int4", "int8", "bfloat16" or "float16"; None keeps the model's dtype.
    kv_cache: the same, but for "int4".
    activations: integer weights meet "int8" inputs, unless this is "int16", which is for int8 weights.
    calibration: batches that show what inputs to expect. Each is a text, a tensor, a tuple of arguments or a
        dict of keywords. By default a model that takes text reads a short one.
    exclude: modules whose weights stay ordinary parameters. Each is the end of a name, such as "lm_head" or
        "layers.0.*_proj".
    tensor_parallel: True or a process group, to share the model among the ranks of torch.distributed.
    draft: a small model with the same vocabulary, or its name, which guesses tokens so that generation is
        faster. With None, guesses are only copied from the context, and with False there are none.
    """
    drafts.check_draft(draft)
    outer = module_of(model, "accelerate")
    inner, settings = (
        adapters.wrapped_model(outer),
        check_settings(weights, kv_cache, tensor_parallel, activations, calibration, exclude),
    )
    earlier = vars(inner).get("ferrule_settings")
    if earlier is None:
        _check(inner, settings)
        batches = Calibration(calibration, getattr(model, "tokenizer", None), weights == "int4")
        _convert_model(inner, settings, tensor_parallel, batches, _excluded(outer, inner, exclude))
    elif exclude:
        raise ValueError(f"accelerate: the model already has {earlier}; load it again to exclude modules")
    elif calibration is not None:
        raise ValueError(f"accelerate: the model already has {earlier}; load it again to calibrate it")
    elif settings not in (earlier, Settings(None, None, False)):
        raise ValueError(f"accelerate: the model already has {earlier}; load it again to get {settings}")
    adapters.replace_layers(inner)
    for part in {outer, inner, *outermost_models(inner)}:
        part.requires_grad_(False).train(False)
        give_role(part, "frozen", _dtype_of(inner))
    for part in outer.modules():
        make_picklable(part)
    if draft is not None:
        drafts.set_draft(inner, draft)
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s", describe(model))
    return model

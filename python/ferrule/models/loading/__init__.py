"""`from_pretrained`: a checkpoint in any form becomes an accelerated model, a layer at a time."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from ferrule.models import saving
from ferrule.models.conversion import accelerate
from ferrule.models.generation.drafts import check_draft
from ferrule.models.loading import fit, four_bit, fp8, own_format
from ferrule.models.loading.checkpoint import Checkpoint, quantization_of
from ferrule.models.settings import Settings, check_settings
from ferrule.models.weights.deferred import Deferred, deferred, is_rounded, values_of
from ferrule.models.weights.packed import FLOATS

_ACCELERATE_OPTIONS = ("tensor_parallel", "activations", "calibration", "exclude")


def model_class(checkpoint: Checkpoint, config: Any) -> Any:
    for name in config.architectures or ():
        remote = [path for path in getattr(config, "auto_map", {}).values() if str(path).endswith(f".{name}")]
        if remote and checkpoint.trusts_code:
            return get_class_from_dynamic_module(remote[0], checkpoint.name, **checkpoint.hub)
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(
        f"from_pretrained: transformers has no model of {checkpoint.name}'s type, {config.model_type}"
    )


def _deferred(tensor: Tensor, keeps_rounding: bool) -> Tensor:
    if tensor.ndim < 2 or tensor.dtype not in FLOATS or (keeps_rounding and isinstance(tensor, Deferred)):
        return tensor
    return deferred(tensor.shape, tensor.dtype, lambda: values_of(tensor))


def _check_floats(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    """transformers would take the levels of a method that the config does not name for values."""
    for name, tensor in tensors.items():
        is_narrow = tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())
        if name.endswith(".weight") and is_narrow:
            if checkpoint.file("hf_quant_config.json"):
                reason = "its hf_quant_config.json names a method that Ferrule cannot honour"
            elif not tensor.is_floating_point():
                reason = f"{name} is {tensor.dtype}, and no quantization_config says what that stands for"
            else:
                continue
            raise ValueError(f"from_pretrained: {checkpoint.name} cannot be loaded, since {reason}")


def _tensors(checkpoint: Checkpoint, kind: Any, config: Any, foreign: Any) -> dict[str, Tensor]:
    if not (checkpoint.gguf or foreign):
        return checkpoint.tensors(config)
    if foreign and fp8.is_named_by(foreign):
        return fp8.as_weights(checkpoint.name, checkpoint.tensors(config), foreign)
    with torch.device("meta"):
        skeleton = kind(config)
    if checkpoint.gguf:
        return checkpoint.gguf.tensors(skeleton)
    flipped = tuple(
        f"{name.partition('.')[2]}.weight" for name, m in skeleton.named_modules() if isinstance(m, Conv1D)
    )
    tensors = four_bit.as_weights(checkpoint.name, checkpoint.tensors(config), foreign)
    return {name: t.mT if is_rounded(t) and name.endswith(flipped) else t for name, t in tensors.items()}


def _load_others(checkpoint: Checkpoint, config: Any, settings: Settings, options: dict[str, Any]) -> Any:
    # A 16-bit file has nothing to keep from 4 bits.
    keeps = settings.weights is None or (settings.weights == "int4" and checkpoint.is_quantized(config))
    kind, foreign = model_class(checkpoint, config), quantization_of(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    tensors = _tensors(checkpoint, kind, config, foreign)
    _check_floats(checkpoint, tensors)
    kind, more = fit.filled_class(kind, config, tensors)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict={name: _deferred(tensor, keeps) for name, tensor in tensors.items()},
        generation_config=checkpoint.generation_config(config),
        **options | more,
    )
    fit.check(checkpoint.name, model, report, tensors)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    return model


def _load_own(checkpoint: Checkpoint, config: Any, options: dict[str, Any]) -> Any:
    tensors = checkpoint.tensors(config)
    kind, more = fit.filled_class(model_class(checkpoint, config), config, tensors)
    token = own_format.is_left_to_caller.set(True)
    try:
        model, report = kind.from_pretrained(
            checkpoint.name, config=config, **checkpoint.hub, **options | more
        )
    finally:
        own_format.is_left_to_caller.reset(token)
    fit.check(checkpoint.name, model, report, tensors)
    return model


def _own_settings(name: str, stored: dict[str, Any], asked: Settings, calibration: Any) -> Settings:
    config = own_format.FerruleConfig(**stored)
    settings = asked._replace(weights=config.weights, activations=config.activations)
    if calibration is not None or (asked.weights and asked != settings):
        raise ValueError(
            f"from_pretrained: {name} was saved with weights={config.weights!r} and "
            f"activations={config.activations!r}; "
            "for other settings or calibration, load the original"
        )
    return settings


@torch.inference_mode(False)
def from_pretrained(
    name_or_path: str | os.PathLike[str],
    weights: str | None = None,
    kv_cache: str | None = None,
    **options: Any,
) -> Any:
    """Load a checkpoint as an accelerated model of its own architecture.

    name_or_path: a name on the Hugging Face hub, a folder, or a .gguf file. It may hold float weights,
        Ferrule's, or those of GPTQ, AWQ, compressed-tensors or FP8.
    weights, kv_cache: as for `accelerate`. Under None or "int4", weights in 4 bits keep their values.
    options: the other options of `accelerate`, and those of transformers' `from_pretrained`, such as dtype,
        revision or gguf_file.
    """
    check_draft(draft := options.pop("draft", None))
    own = {name: options.pop(name) for name in _ACCELERATE_OPTIONS if name in options}
    settings, checkpoint = check_settings(weights, kv_cache, **own), Checkpoint(name_or_path, options)
    if str(options.pop("device_map", None)) not in ("None", "cpu", "auto"):
        raise ValueError(
            "from_pretrained: device_map must be None, since an accelerated model runs on the CPU"
        )
    config, options = checkpoint.config(options)
    if not checkpoint.gguf and checkpoint.file("adapter_config.json"):
        raise ValueError(
            f"from_pretrained: {checkpoint.name} holds an adapter beside its model; keep that in a "
            "folder of its own, or load both with transformers and call accelerate"
        )
    stored, options["output_loading_info"] = quantization_of(config), True
    try:
        if stored.get("quant_method") == saving.METHOD:
            settings = _own_settings(checkpoint.name, stored, settings, own.get("calibration"))
            model = _load_own(checkpoint, config, options)
        else:
            model = _load_others(checkpoint, config, settings, options)
    except SafetensorError as error:
        raise ValueError(
            f"from_pretrained: a weights file of {checkpoint.name} is truncated or damaged: {error}"
        ) from None
    if (settings.weights == "int4" or "calibration" in own) and not all(map(is_rounded, _matrices(model))):
        with contextlib.suppress(OSError, ValueError, TypeError, ImportError):  # calibration says so
            vars(model)["tokenizer"] = checkpoint.tokenizer()
    accelerate(
        model,
        settings.weights,
        kv_cache,
        draft=draft,
        **dict[str, Any](own, activations=settings.activations),
    )
    vars(model).pop("tokenizer", None)
    return model


def _matrices(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if isinstance(parameter, Deferred)]

"""Why a call of `generate` might not give the same on the engine. Whatever is not known is an obstacle."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, InfNanRemoveLogitsProcessor

from ferrule._capture import tracer
from ferrule._torch import private as torch_private
from ferrule.models import adapters, private
from ferrule.models.caches.preallocated import KEYWORD, PreallocatedCache
from ferrule.models.forward import CapturedForward
from ferrule.models.generation import step

_KNOWN_CODE = "transformers.", "torch.nn.modules.", "ferrule.", "peft.tuners.lora.", "kernels."
_KNOWN_INPUTS = {KEYWORD, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_PREPARE = "prepare_inputs_for_generation"
_METHODS = "generate", _PREPARE, *private.LOOP_METHODS
# Keywords that transformers gives only to its own loops.
_FOR_OTHER_LOOPS = "custom_generate", "assistant_model", "assistant_tokenizer", "synced_gpus"


@functools.lru_cache(1024)
def _is_known(function: Any) -> bool:
    while str(getattr(function, "__globals__", {}).get("__name__")).startswith(
        (*_KNOWN_CODE, "torch.utils.")
    ):
        if not (function := getattr(function, "__wrapped__", None)):
            return True
    return False


def _is_stock(model: Any, name: str) -> bool:
    """PEFT puts its own `prepare_inputs_for_generation` on the model, which changes nothing for LoRA."""
    method = getattr(type(model), name) if name == "generate" else getattr(model, name)
    if name == _PREPARE and (inner := adapters.passed_through(method)):
        method = inner
    function = getattr(method, "__func__", method)
    return function is getattr(GenerationMixin, name) and _is_known(function)


def of_call(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """Before transformers has prepared anything."""
    if not private.HAS_BATCHING:
        return "the engine needs transformers 5.27 or newer"
    if args[2:]:
        return "more than two arguments are given by position"
    for name in _FOR_OTHER_LOOPS:
        if kwargs.get(name) not in (None, False):
            return f"{name} is given"
    if torch.compiler.is_compiling() or tracer.current() or torch_private.is_anything_watching():
        return "autocast, a mode or a transform is on"
    return next((f"the model has its own {name}" for name in _METHODS if not _is_stock(model, name)), None)


def of_config(config: Any) -> str | None:
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        return f"the call is for {mode.replace('_', ' ')}"
    asked = (
        "token_healing",
        "output_attentions",
        "output_hidden_states",
        "cache_implementation",
        "is_assistant",
    )
    return next((f"{name} is set" for name in asked if getattr(config, name, None)), None)


def of_modules(model: Any) -> str | None:
    """Others' code may take a row's place in its batch for its position, or keep what it sees of drafts."""
    if torch_private.every_module_is_hooked():
        return "every module has a hook"
    if not isinstance(vars(model).get("forward"), CapturedForward) or torch_private.is_compiled(model):
        return "its forward has been replaced"
    for module in model.modules():
        own = vars(module).get("forward")
        if not _is_known(type(module).forward) or not (
            own is None or isinstance(own, CapturedForward | adapters.MixedForward)
        ):
            return f"a {type(module).__name__} runs code that is not transformers' own"
        for hooks in torch_private.forward_hooks(module):
            if hooks and any(
                getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks.values()
            ):
                return f"a {type(module).__name__} has a hook"
    return None


def of_hybrid(model: Any, config: Any, is_padded: bool) -> str | None:
    """In transformers, some scans start each chunk afresh, and a bias carries padding into a state."""
    if getattr(config, "prefill_chunk_size", None):
        return "prefill_chunk_size is set"
    width = model.get_input_embeddings().embedding_dim
    for module in model.modules() if is_padded else ():
        parts = [*module.children()]
        if any(isinstance(part, nn.Conv1d) for part in parts) and any(
            isinstance(part, nn.Linear) and part.in_features == width and part.bias is not None
            for part in parts
        ):
            return "its padding would reach a recurrent state"
    return None


def of_inputs(model: Any, ids: Tensor, processors: Any, config: Any, inputs: Mapping[str, Any]) -> str | None:
    given = {
        name for name, value in inputs.items() if value is not None and (type(value) is not dict or value)
    }
    for name in sorted(given - _KNOWN_INPUTS):
        return f"{name} is given"
    cache: Any = inputs.get(KEYWORD)
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if (
        not inputs.get("use_cache")
        or type(cache) not in (DynamicCache, PreallocatedCache)
        or cache.offloading
    ):
        return "the call uses no plain DynamicCache"
    if type(ids) is not Tensor or ids.ndim != 2 or ids.dtype != torch.int64 or not ids.numel():
        return "its input_ids are no rows of int64"
    mask = torch.ones_like(ids) if mask is None else mask
    if mask.shape != ids.shape or not (
        mask[:, -1].all() and torch.equal(mask.long(), mask.bool().long().cummax(1).values)
    ):
        return "its attention_mask is not padding on the left"
    if positions is not None and positions.ndim == 3 and len(positions) and (positions == positions[0]).all():
        positions = positions[0]  # text alone has the same on each of an image's axes
    if (
        positions is None
        or positions.shape[-1:] != ids.shape[1:]
        or positions.ndim != 2
        or ((positions != mask.long().cumsum(1) - 1) & mask.bool()).any()
    ):
        return "its position_ids do not count its tokens"
    if config.max_length > (step.steady_length(model.config.get_text_config(decoder=True)) or sys.maxsize):
        return "its rotary embedding may change with the length"
    if any(isinstance(processor, InfNanRemoveLogitsProcessor) for processor in processors):
        return "it expects logits that are not finite"
    return None

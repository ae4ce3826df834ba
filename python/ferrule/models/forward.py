"""A module's `forward`, run as a program. Where a module cannot be one, its parts try."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ferrule._capture import facts, objects, traced_int, tracer, understood
from ferrule._capture.captured import Captured
from ferrule.models import recurrences
from ferrule.models.caches import paging, states
from ferrule.models.caches.buffer import KVBuffer
from ferrule.models.method import Method

# Transformers leaves the first behind, idle, once a call has asked for hidden states. The second is PEFT's.
objects.harmless_hooks |= {"output_capturing_hook", "_adapter_names_pre_forward_hook", "_before_forward"}
traced_int.eager_checks["transformers"] = {"torch_compilable_check", "_check"}
facts.ADDRESS_KEYS.add("_original_object_hash")
understood.CLASSES.append(KVBuffer)  # which a cache holds


class CapturedForward(Method):
    before: Callable[..., None] | None = None  # like a forward pre-hook, but PEFT calls `forward` itself

    def __init__(self, module: nn.Module) -> None:
        self.model, self.__name__, self.captured = module, "forward", Captured()
        recurrences.install(type(module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.model
        if torch.compiler.is_dynamo_compiling():
            # Dynamo fails at a module whose packed parameter it has already met in another, as a tied one.
            for part in module.modules():
                part.training  # noqa: B018
        if torch.compiler.is_compiling() or paging.current():  # a batch has a program of its own
            return type(module).forward(module, *args, **kwargs)
        if self.before:
            self.before(module, args, kwargs)
        if tracer.current():
            return type(module).forward(module, *args, **kwargs)
        function = functools.partial(type(module).forward, module)
        if states.holders_in((*args, *kwargs.values())):
            result, *changes = self.captured(
                module, functools.partial(states.on_copies, function), args, kwargs
            )
            states.apply(*changes)
            return result
        return self.captured(module, function, args, kwargs)


def _has_code(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and "forward" not in vars(module)


def install(model: nn.Module, left_out: Collection[nn.Module]) -> None:
    """On the whole, on each model in it, and on each repeated block and its larger parts."""
    blocks = [
        block
        for m in model.modules()
        if isinstance(m, nn.ModuleList | nn.Sequential)
        for block in m.children()
    ]
    blocks += [part for block in blocks for part in block.children()]
    chosen = [model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))]
    for module in chosen + [block for block in blocks if any(True for _ in block.children())]:
        if _has_code(module) and module not in left_out:
            vars(module)["forward"] = CapturedForward(module)


def captured_of(module: nn.Module) -> Captured | None:
    forward = vars(module).get("forward")
    return forward.captured if isinstance(forward, CapturedForward) else None

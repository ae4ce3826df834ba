"""PEFT's LoRA layers on `lora_add_`. PEFT still loads, names and chooses the adapters."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule._torch import private
from ferrule._torch.builtin import ops


class Stack(NamedTuple):
    """Adapters of one rank, scale and dtype."""

    names: tuple[str, ...]
    lora_a: Tensor
    lora_b: Tensor
    scale: float


@functools.lru_cache(maxsize=64)
def _indices(chosen: tuple[str, ...], stacked: tuple[str, ...], tokens_each: int) -> Tensor | None:
    rows = [stacked.index(name) if name in stacked else -1 for name in chosen]
    return torch.tensor(rows).repeat_interleave(tokens_each) if max(rows) >= 0 else None


def _stack(side: Any, names: list[str]) -> Tensor:
    """The layers' weights become views of the result, so they are held once and edits show in it."""
    linears = [side[name] for name in names]
    with torch.inference_mode(False):
        stacked = torch.stack([linear.weight.detach() for linear in linears])
        for linear, weight in zip(linears, stacked, strict=True):
            linear.weight.data = weight
    return stacked


class MixedForward:
    """Takes the place of a LoRA layer's `forward`, and leaves to it whatever is not plain LoRA."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.restack()

    def __reduce__(self) -> Any:
        return object.__new__, (MixedForward,), {"layer": self.layer, "live": None}

    def restack(self) -> None:
        layer, kinds = self.layer, collections.defaultdict(list)
        for name, down in layer.lora_A.items():
            kinds[down.weight.shape, down.weight.dtype, layer.scaling[name]].append(name)
        self.stacks = [
            Stack(tuple(names), _stack(layer.lora_A, names), _stack(layer.lora_B, names), scale)
            for (_, _, scale), names in kinds.items()
        ]
        linears = [*layer.lora_A.values(), *layer.lora_B.values()]
        self.plain = all(type(linear) is nn.Linear and linear.bias is None for linear in linears)
        self.hooks = [table for linear in linears for table in private.forward_hooks(linear)]
        self.weights = [linear.weight for linear in linears]
        self.live = [
            layer.scaling,
            *(private.module_tables(side)[0] for side in (layer.lora_A, layer.lora_B)),
        ]
        self.live += [private.module_tables(linear)[1] for linear in linears]
        self.snapshot = [table.copy() for table in self.live], list(map(Tensor.data_ptr, self.weights))

    def is_current(self) -> bool:
        try:
            return (
                self.live is not None
                and (self.live, list(map(Tensor.data_ptr, self.weights))) == self.snapshot
            )
        except RuntimeError:  # two different tensors were compared
            return False

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, names = self.layer, kwargs.get("adapter_names")
        unusual = args or len(kwargs) > (names is not None) or torch.compiler.is_compiling()
        if not unusual and not self.is_current():
            self.restack()
        if (
            unusual
            or not self.plain
            or layer.merged_adapters
            or layer.disable_adapters
            or layer.lora_variant
            or layer.training
            or any(self.hooks)
            or (names is not None and len(names) != len(x))
            or (torch.is_grad_enabled() and private.watched(x, *self.weights))
            or not x.numel()
        ):
            return type(layer).forward(layer, x, *args, **kwargs)
        y = layer.base_layer(x)
        inputs, outputs = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        for chosen in [(name,) for name in layer.active_adapters] if names is None else [tuple(names)]:
            for stack in self.stacks:
                indices = _indices(chosen, stack.names, inputs.shape[0] // len(chosen))
                if indices is not None:
                    ops.lora_add_(inputs, stack.lora_a, stack.lora_b, indices, outputs, stack.scale)
        return y


def _peft_class(path: str) -> Any:
    """If PEFT was never imported, no model holds anything of its."""
    home, _, name = path.rpartition(".")
    return getattr(sys.modules.get(home), name, ())


def wrapped_model(model: nn.Module) -> Any:
    return model.get_base_model() if isinstance(model, _peft_class("peft.PeftModel")) else model


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """All that PEFT's layers hold besides the layers that they wrap."""
    tuners: list[Any] = [
        m for m in model.modules() if isinstance(m, _peft_class("peft.tuners.tuners_utils.BaseTunerLayer"))
    ]
    return {module for tuner in tuners for module in {*tuner.modules()} - {*tuner.base_layer.modules()}}


def replace_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is _peft_class("peft.tuners.lora.Linear") and "forward" not in vars(module):
            vars(module)["forward"] = MixedForward(module)

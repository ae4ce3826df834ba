"""PEFT's LoRA layers on `lora_add_`. PEFT still loads, names and chooses the adapters."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import tracer
from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models import paging
from ferrule.models.layers import is_patched
from ferrule.models.packed import PackedModule


def _indices(uses: tuple[bool, ...], tokens: int) -> Tensor:
    """For each token, 0 if its sequence uses an adapter, and else -1."""
    return torch.tensor([use - 1 for use in uses]).repeat_interleave(tokens // len(uses))


def _shared_indices(uses: tuple[bool, ...], tokens: int) -> Tensor:
    """A program makes them once for all its layers."""
    trace = tracer.current()
    if not trace:
        return _indices(uses, tokens)
    key = "adapter", uses, trace.symbolic(tokens)
    if key not in trace.notes:
        trace.notes[key] = trace.opaque(_indices, (tokens,), uses, tokens)
    return trace.notes[key]


def _is_plain(linear: Any) -> bool:
    is_own = type(linear) is nn.Linear and "forward" not in vars(linear) and not is_patched(nn.Linear)
    return is_own and linear.bias is None and not any(private.forward_hooks(linear))


class MixedForward:
    """Takes the place of a LoRA layer's `forward`, and leaves to it whatever is not plain LoRA."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def serves(self, names: Iterable[str]) -> bool:
        layer = self.layer
        return (
            getattr(type(layer).forward, "__module__", None) == type(layer).__module__
            and not (layer.merged_adapters or layer.disable_adapters or layer.lora_variant or layer.training)
            and all(
                _is_plain(layer.lora_A[name]) and _is_plain(layer.lora_B[name])
                for name in names
                if name in layer.lora_A
            )
        )

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, names, batch = self.layer, kwargs.get("adapter_names"), paging.current()
        of_tokens = batch and batch.adapters
        used = [
            name
            for name in dict.fromkeys(of_tokens or names or layer.active_adapters)
            if name in layer.lora_A
        ]
        linears = [(layer.lora_A[name], layer.lora_B[name]) for name in used]
        if (
            args
            or len(kwargs) > (names is not None)
            or torch.compiler.is_compiling()
            or not self.serves(used)
            or (names is not None and len(names) != x.shape[0])
            or private.needs_grad((x, [linear.weight for pair in linears for linear in pair]), {})
            or not x.numel()
        ):
            if of_tokens:
                raise RuntimeError("an adapter for each request needs plain LoRA layers")
            return type(layer).forward(layer, x, *args, **kwargs)
        y = layer.base_layer(x)
        inputs, outputs = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        for name, (down, up) in zip(used, linears, strict=True):
            uses = tuple(name == other for other in names or [name])
            indices = of_tokens[name] if of_tokens else _shared_indices(uses, inputs.shape[0])
            ops.lora_add_(inputs, down.weight[None], up.weight[None], indices, outputs, layer.scaling[name])
        return outputs.view(*x.shape[:-1], -1)


def _peft_class(path: str) -> Any:
    """If PEFT was never imported, no model holds anything of its."""
    home, _, name = path.rpartition(".")
    return getattr(sys.modules.get(home), name, ())


def wrapped_model(model: nn.Module) -> Any:
    return model.get_base_model() if isinstance(model, _peft_class("peft.PeftModel")) else model


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """PEFT's layers, and all that they hold but the layers that they only call."""
    tuners: list[Any] = [
        m for m in model.modules() if isinstance(m, _peft_class("peft.tuners.tuners_utils.BaseTunerLayer"))
    ]
    own = {module for tuner in tuners for module in {*tuner.modules()} - {*tuner.base_layer.modules()}}
    return own | {
        t.base_layer for t in tuners if isinstance(t, _peft_class("peft.tuners.lora.layer.ParamWrapper"))
    }


def choosable(model: nn.Module) -> tuple[list[str], list[str]]:
    """The adapters that each token of a batch can choose among, and those of them that are active."""
    kinds = (
        _peft_class("peft.tuners.tuners_utils.BaseTunerLayer"),
        _peft_class("peft.utils.other.AuxiliaryTrainingWrapper"),
    )
    layers: list[Any] = [module for module in model.modules() if isinstance(module, kinds)]
    names = {name: None for layer in layers for name in getattr(layer, "lora_A", ())}
    for layer in layers:
        # With lm_head, only some tokens reach the layer.
        is_head = layer is getattr(model, "lm_head", None)
        if is_head or not (isinstance(layer.forward, MixedForward) and layer.forward.serves(names)):
            raise ValueError(
                "an adapter for each request needs plain LoRA on the blocks' linear layers, but one is a "
                f"{type(layer).__name__} of another kind"
            )
    return list(names), list(layers[0].active_adapters) if layers else []


def replace_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is _peft_class("peft.tuners.lora.Linear") and "forward" not in vars(module):
            vars(module)["forward"] = MixedForward(module)


def _refuse_adapting_packed_weights(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Such an adapter writes the weight at each call, which would raise only then."""
    if isinstance(child, PackedModule) and isinstance(
        parent, _peft_class("peft.tuners.lora.layer.ParamWrapper")
    ):
        raise RuntimeError("an adapter with target_parameters must be loaded before ferrule.accelerate")


nn.modules.module.register_module_module_registration_hook(_refuse_adapting_packed_weights)

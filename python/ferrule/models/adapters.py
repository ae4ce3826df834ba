"""PEFT's LoRA layers on `lora_add_`. PEFT still loads, names and chooses the adapters."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import tracer
from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.caches import paging
from ferrule.models.weights.layers import is_patched
from ferrule.models.weights.packed import PackedModule

_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


def _indices(uses: tuple[bool, ...], tokens: int) -> Tensor:
    """For each token, 0 if its sequence uses an adapter, and else -1."""
    return torch.tensor([[use - 1] for use in uses]).expand(-1, tokens // len(uses)).reshape(-1)


def _shared_indices(uses: tuple[bool, ...], tokens: int) -> Tensor:
    """A program makes them once for all its layers."""
    trace = tracer.current()
    if not trace:
        return _indices(uses, tokens)
    key = "adapter", uses, trace.symbolic(tokens)
    if key not in trace.notes:
        trace.notes[key] = _indices(uses, tokens)
    return trace.notes[key]


def _is_plain(linear: Any, may_have_bias: bool = False) -> bool:
    is_own = type(linear) is nn.Linear and "forward" not in vars(linear) and not is_patched(nn.Linear)
    return is_own and (may_have_bias or linear.bias is None) and not any(private.forward_hooks(linear))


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
                _is_plain(layer.lora_A[name]) and _is_plain(layer.lora_B[name], may_have_bias=True)
                for name in names
                if name in layer.lora_A
            )
        )

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, names, batch = self.layer, kwargs.get("adapter_names"), paging.current()
        of_tokens = batch and batch.adapters
        # In the order of their loading, so that a token's bits do not depend on which others the batch uses.
        wanted = of_tokens or names or layer.active_adapters
        used = [name for name in layer.lora_A if name in wanted]
        linears = [(layer.lora_A[name], layer.lora_B[name]) for name in used]
        if (
            args
            or len(kwargs) > (names is not None)
            or torch.compiler.is_compiling()
            or not self.serves(used)
            or (names is not None and len(names) != x.shape[0])
            or private.needs_grad((x, [t for a, b in linears for t in (a.weight, b.weight, b.bias)]), {})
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
            if up.bias is not None:  # which is an adapter of rank 1 on an input of ones
                ones, one = inputs.new_ones(inputs.shape[0], 1), up.bias.new_ones(1, 1, 1)
                ops.lora_add_(ones, one, up.bias[None, :, None], indices, outputs, layer.scaling[name])
        return outputs.view(*x.shape[:-1], -1)


def _peft_class(path: str) -> Any:
    """If PEFT was never imported, no model holds anything of its."""
    home, _, name = path.rpartition(".")
    return getattr(sys.modules.get(home), name, ())


def wrapped_model(model: nn.Module) -> Any:
    return model.get_base_model() if isinstance(model, _peft_class("peft.PeftModel")) else model


def passed_through(method: Any) -> Any:
    """The base model's `prepare_inputs_for_generation`, if this is PEFT's and adds nothing to it."""
    wrapper: Any = getattr(method, "__self__", None)
    if (
        not isinstance(wrapper, _peft_class("peft.PeftModelForCausalLM"))
        or wrapper.active_peft_config.is_prompt_learning
    ):
        return None
    return wrapper.base_model_prepare_inputs_for_generation


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """PEFT's layers, and all that they hold but the layers that they only call."""
    tuners: list[Any] = [
        m for m in model.modules() if isinstance(m, _peft_class("peft.tuners.tuners_utils.BaseTunerLayer"))
    ]
    own = {module for tuner in tuners for module in {*tuner.modules()} - {*tuner.base_layer.modules()}}
    return own | {
        t.base_layer for t in tuners if isinstance(t, _peft_class("peft.tuners.lora.layer.ParamWrapper"))
    }


def _check_base_is_kept(name: str, config: Any) -> None:
    start = getattr(config, "init_lora_weights", True)
    changes = {"bias": getattr(config, "bias", "none") != "none"}
    changes["init_lora_weights"] = isinstance(start, str) and start.lower() not in _STARTS_THAT_KEEP_THE_BASE
    for option in filter(changes.get, changes):
        raise ValueError(
            f"an adapter for each request needs the base model's own weights, but adapter {name!r} has "
            f"changed them, with {option}={getattr(config, option)!r}"
        )


def choosable(model: nn.Module) -> tuple[list[str], list[str]]:
    """The adapters that each token of a batch can choose among, and those of them that are active."""
    kinds = (
        _peft_class("peft.tuners.tuners_utils.BaseTunerLayer"),
        _peft_class("peft.utils.other.AuxiliaryTrainingWrapper"),
    )
    layers: list[Any] = [module for module in model.modules() if isinstance(module, kinds)]
    names = {name: None for layer in layers for name in getattr(layer, "lora_A", ())}
    for name, config in getattr(model, "peft_config", {}).items():
        _check_base_is_kept(name, config)
    for layer in layers:
        # With lm_head, only some tokens reach the layer.
        is_head = layer is getattr(model, "lm_head", None)
        if is_head or not (isinstance(layer.forward, MixedForward) and layer.forward.serves(names)):
            raise ValueError(
                "an adapter for each request needs plain LoRA on the blocks' linear layers, but one is a "
                f"{type(layer).__name__} of another kind"
            )
    return list(names), list(layers[0].active_adapters) if layers else []


def _base_parameters(model: nn.Module) -> dict[str, Tensor]:
    """By their names before PEFT wrapped any layer."""
    named = model.named_parameters(remove_duplicate=False)
    return {key.replace(".base_layer.", "."): value for key, value in named if ".lora_" not in key}


def _take_bias(model: nn.Module, name: str, key: str, original: Tensor) -> bool:
    """Moves what the adapter added to a base layer's bias into its own `lora_B`, if it has one there."""
    layer: Any = model.get_submodule(key.rpartition(".")[0])
    if not key.endswith(".bias") or name not in getattr(layer, "lora_B", ()) or not layer.scaling[name]:
        return False
    up, bias = layer.lora_B[name], layer.base_layer.bias
    added = (bias.float() - original) / layer.scaling[name] + (0 if up.bias is None else up.bias)
    up.bias = nn.Parameter(added.to(up.weight.dtype), False)
    bias.copy_(original)
    return True


@torch.no_grad()
def load_apart(model: Any, paths: Mapping[str, str]) -> Any:
    """Gives a PeftModel in which no adapter changes what the base model or another adapter computes. PEFT
    alone writes whatever else an adapter's file holds, such as biases, over the base model's."""
    peft, wrapped = importlib.import_module("peft"), None
    for name, path in paths.items():
        stored = peft.load_peft_weights(path, "cpu")
        keys = {key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in stored}
        originals = {key: value.clone() for key, value in _base_parameters(model).items() if key in keys}
        if wrapped is None:
            wrapped = peft.PeftModel.from_pretrained(model, path, name, autocast_adapter_dtype=False)
        else:
            wrapped.load_adapter(path, name, autocast_adapter_dtype=False)
        for key, value in _base_parameters(model).items():
            is_changed = key in originals and not torch.equal(value, originals[key])
            if is_changed and not _take_bias(model, name, key, originals[key]):
                raise ValueError(
                    f"adapter {name!r} must leave the base model as it is, but it changes {key}; merge it, "
                    "and serve the result"
                )
        wrapped.peft_config[name].bias = "none"
    return wrapped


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

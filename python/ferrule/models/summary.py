"""Tells what `accelerate` replaced in a model, and what it did not."""

from __future__ import annotations

import collections
from typing import Any

from torch import nn

from ferrule.models import adapters, attention, fused
from ferrule.models.layers import Packed
from ferrule.models.plan import FAMILIES, is_stock


def held_bytes(model: nn.Module) -> int:
    """Of parameters and buffers, with a shared one counted once."""
    return sum({t.data_ptr(): t.nbytes for t in (*model.parameters(), *model.buffers())}.values())


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _decoder(base: Any) -> str:
    if not isinstance(base.forward, fused.FusedForward):
        return f"not fused, since only {', '.join(FAMILIES.values())} are"
    plan = base.forward.current_plan()
    return f"not fused, since {plan.obstacle}" if plan.obstacle else f"{len(plan.layers)} layers, fused"


def describe(model: nn.Module) -> str:
    """A few lines on which parts of the model run on Ferrule's operators, as it stands now."""
    inner = adapters.wrapped_model(model)
    settings = getattr(inner, "ferrule_settings", None)
    if settings is None:
        return f"{type(model).__name__} has not been accelerated"
    replaced: collections.Counter[str] = collections.Counter()
    kept: collections.Counter[str] = collections.Counter()
    of_adapters = {
        m
        for layer in inner.modules()
        if isinstance(layer.forward, adapters.MixedForward)
        for m in adapters.adapter_modules(layer)
    }
    for module in inner.modules():
        name = type(module).__name__
        if isinstance(module, Packed):
            replaced[f"{name} of {_name(module.packed.dtype)}"] += 1
        elif isinstance(module.forward, adapters.MixedForward):
            replaced["LoRA layer"] += 1
        elif is_stock(module, "RMSNorm"):
            replaced[name] += 1
        elif module not in of_adapters and any(True for _ in module.parameters(recurse=False)):
            kept[name] += 1
    facts = {
        "decoder": _decoder(inner.base_model),
        "attention": f"replaced, with a cache of {settings.kv_cache or _name(inner.dtype)}"
        if attention.is_installed(inner)
        else "the model's own",
        "replaced": ", ".join(f"{count} {name}" for name, count in replaced.items()) or "no layer",
        "kept": ", ".join(f"{count} {name}" for name, count in kept.items()) or "no layer with weights",
        "weights": f"{held_bytes(model) / 2**20:.1f} MiB" + " on this rank" * settings.tensor_parallel,
    }
    return "\n".join([type(inner).__name__, *(f"  {name:10} {fact}" for name, fact in facts.items())])

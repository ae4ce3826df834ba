"""Tells what `accelerate` replaced in a model, and what it did not."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ferrule._capture.partition import called_with, function_name
from ferrule._capture.replay import Replay
from ferrule._torch import private
from ferrule.models import adapters, attention
from ferrule.models.forward import captured_of
from ferrule.models.generation.generate import latest_generation
from ferrule.models.weights import formats
from ferrule.models.weights.packed import PackedModule, PackedParameter, PackedWeight, held_bytes


def module_of(model: Any, caller: str) -> nn.Module:
    pipeline = getattr(sys.modules.get("transformers.pipelines"), "Pipeline", ())
    module = model.model if isinstance(model, pipeline) else model
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{caller}: model must be a torch.nn.Module or a pipeline, got {type(model).__name__}"
        )
    return module


def unpacked_share(model: nn.Module, least_rank: int = 0) -> float:
    counted = [parameter for parameter in model.parameters() if parameter.ndim >= least_rank]
    unpacked = sum(parameter.numel() for parameter in counted if type(parameter) is not PackedParameter)
    return unpacked / max(sum(parameter.numel() for parameter in counted), 1)


def latest_calls(module: nn.Module) -> Iterator[tuple[nn.Module, Replay | str]]:
    """What served the outermost parts that have been called, or why nothing did."""
    captured = captured_of(module)
    latest = captured.latest if captured else None
    if latest:
        yield module, latest
    if not isinstance(latest, Replay):
        for child in module.children():
            yield from latest_calls(child)


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in collections.Counter(names).items())


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _format(weight: PackedWeight) -> str:
    return (
        weight.format
        if weight.format in formats.DTYPES
        else f"int{formats.bits(weight.format)} ({weight.format})"
    )


def _how(latest: Replay | str) -> str:
    if isinstance(latest, str):
        return f"its own code, since {latest}"
    count, steps = len(latest.programs), sum(program.step_count for program in latest.programs)
    text = f"{count} program{'s' * (count != 1)} of {steps} steps"
    work = latest.in_torch
    weights = {id(x.detail): x.detail for action in work for x in called_with(action) if x.kind == "weight"}
    share = sum(w.nbytes for w in weights.values()) / max(
        sum({id(w): w.nbytes for w in latest.all_weights}.values()), 1
    )
    if work:
        text += f"; PyTorch runs {_counted(map(function_name, work))}"
        text += f", with {share:.1%} of the weights' bytes" if weights else ""
    return text


def _wider_layers(model: Any, usual: str | None) -> str:
    dtypes = {index: _name(storage.dtype) for index, storage in vars(model).get("ferrule_cache", {}).items()}
    wider = ", ".join(f"{name} in layer {index}" for index, name in dtypes.items() if name != usual)
    return f", but {wider}" if wider else ""


def _has_weights(module: nn.Module) -> bool:
    """PyTorch's own quantised layers keep theirs out of sight."""
    return bool(private.module_tables(module)[1]) or hasattr(module, "_packed_params")


def describe(model: Any, listing: bool = False) -> str:
    """A few lines on which parts of the model are Ferrule's, and on how its latest call ran.

    listing: also print each step of its programs.
    """
    inner = adapters.wrapped_model(module_of(model, "describe"))
    settings = getattr(inner, "ferrule_settings", None)
    if settings is None:
        return f"{type(model).__name__} has not been accelerated"
    replaced, kept = [], []
    of_adapters = {
        m
        for layer in inner.modules()
        if isinstance(layer.forward, adapters.MixedForward)
        for m in adapters.adapter_modules(layer)
    }
    for module in inner.modules():
        name = type(module).__name__
        if isinstance(module, PackedModule) and module.packed_names():
            kinds = {_format(module.packed_weight(part)): None for part in module.packed_names()}
            replaced.append(f"{name} of {' and '.join(kinds)}")
        elif isinstance(module.forward, adapters.MixedForward):
            replaced.append("LoRA layer")
        elif module not in of_adapters and _has_weights(module):
            kept.append(name)
    calls = list(latest_calls(inner))
    ways = collections.Counter(f"{type(module).__name__}: {_how(latest)}" for module, latest in calls)
    ours = [m for m in inner.modules() if isinstance(m, PreTrainedModel) and attention.is_installed(m)]
    facts = [
        *(
            ("ran", (f"{count} x " if count > 1 else "") + way)
            for way, count in (ways or {"no call yet": 1}).items()
        ),
        *([("generated", how)] if (how := latest_generation(inner)) else []),
        (
            "attention",
            f"replaced, with a cache of {settings.kv_cache or _name(ours[0].dtype)}"
            f"{_wider_layers(ours[0], settings.kv_cache)}"
            if ours
            else "the model's own",
        ),
        ("replaced", _counted(replaced) or "no layer"),
        (
            "kept",
            f"{_counted(kept)}, with {unpacked_share(inner):.1%} of the parameters"
            if kept
            else "no layer with weights",
        ),
        ("weights", f"{held_bytes(inner) / 2**20:.1f} MiB" + " on this rank" * settings.tensor_parallel),
    ]
    programs = [p for _, latest in calls if listing and isinstance(latest, Replay) for p in latest.programs]
    lines = "\n".join([type(inner).__name__, *(f"  {name:10} {fact}" for name, fact in facts)])
    return "\n\n".join([lines, *map(str, programs)])

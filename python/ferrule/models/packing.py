"""Packs a model's weights one at a time, and frees the originals."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from torch import Tensor, nn

from ferrule._torch import private
from ferrule.models import quantization
from ferrule.models.calibration import Calibration
from ferrule.models.deferred import Deferred, is_rounded, values_of
from ferrule.models.packed import Packable
from ferrule.models.parallel import Sharding
from ferrule.models.settings import DTYPES, Settings

_TRIM_AFTER = 1 << 23  # weights


def _trim() -> None:
    """malloc holds on to what is freed."""
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def _release_originals(model: nn.Module) -> None:
    """What is left may be unread, or a view that keeps a whole checkpoint mapped."""
    copies: dict[Tensor, Tensor] = {}
    for table in [table for module in model.modules() for table in private.module_tables(module)[1:]]:
        for name, tensor in [item for item in table.items() if isinstance(item[1], Deferred)]:
            if tensor not in copies:
                values = values_of(tensor).to(tensor.dtype, copy=True)
                copies[tensor] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
            table[name] = copies[tensor]
    for parameter in set(model.parameters()) - set(copies.values()):
        parameter.data = parameter.data.clone()
    _trim()


def _pack_each(
    model: nn.Module,
    parts: Sequence[Any],
    weights: Sequence[Packable],
    settings: Settings,
    calibration: Calibration,
    sharding: Sharding | None,
) -> Iterator[Packable]:
    rounded = [weight for weight in weights if is_rounded(weight.matrices())]
    rest = [weight for weight in weights if not is_rounded(weight.matrices())]
    for weight in rounded:
        weight.keep()
        yield weight
    if not settings.bits:
        for weight in rest:
            weight.pack(DTYPES.get(settings.weights or "", weight.matrices().dtype))
            yield weight
    elif rest:
        if sharding:
            sharding.join()
        outputs = [part.get_output_embeddings() for part in parts]
        heads = [weight for weight in rest if any(owner in outputs for owner, _ in weight.owners)]
        yield from quantization.quantize(
            rest, settings.bits, heads, calibration.observe(model, parts, rest, heads)
        )


def pack_model(
    model: nn.Module,
    parts: Sequence[Any],
    weights: Sequence[Packable],
    settings: Settings,
    calibration: Calibration,
    sharding: Sharding | None,
) -> None:
    """`parts` are the transformers models in it."""
    if sharding:
        sharding.cut()
    counts, untrimmed = {weight: weight.matrices().numel() for weight in weights}, 0
    is_slow = settings.bits or any(isinstance(weight.matrices(), Deferred) for weight in weights)
    rounds = settings.bits and not all(is_rounded(weight.matrices()) for weight in weights)
    bar = {
        "desc": f"Rounding to int{settings.bits}" if rounds else "Packing",
        "unit": "",
        "unit_scale": True,
    }
    with transformers.logging.tqdm(total=sum(counts.values()), disable=not is_slow, **bar) as progress:
        for weight in _pack_each(model, parts, weights, settings, calibration, sharding):
            progress.update(counts[weight])
            if (untrimmed := untrimmed + counts[weight]) > _TRIM_AFTER:
                untrimmed = 0
                _trim()
    if sharding:
        sharding.join()
    _release_originals(model)

"""Packs a model's weights one at a time, and frees the originals."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn

from ferrule._torch import private
from ferrule.models.settings import Settings
from ferrule.models.weights import choice, heap
from ferrule.models.weights.aliases import aliased_parameters
from ferrule.models.weights.calibration import Calibration
from ferrule.models.weights.deferred import Deferred, is_rounded, values_of
from ferrule.models.weights.formats import INT4, of_dtype
from ferrule.models.weights.packed import Packable, Slot
from ferrule.models.weights.view import WeightView

if TYPE_CHECKING:
    from ferrule.models.parallel import Sharding

MOST_UNPACKED = 0.1


def _release_originals(model: nn.Module, aliased: Collection[Tensor]) -> None:
    """What is left may be unread, or a view that keeps a whole checkpoint mapped."""
    copies: dict[Tensor, Tensor] = {}
    for table in [table for module in model.modules() for table in private.module_tables(module)[1:]]:
        for name, tensor in [item for item in table.items() if isinstance(item[1], Deferred)]:
            if tensor not in copies:
                values = values_of(tensor).to(tensor.dtype, copy=True)
                copies[tensor] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
            table[name] = copies[tensor]
    for parameter in set(model.parameters()) - {*copies.values(), *aliased}:
        if not isinstance(parameter, WeightView):
            parameter.data = parameter.data.clone()
    heap.trim()


def _heads(parts: Sequence[Any], weights: Collection[Packable]) -> list[Packable]:
    outputs = [part.get_output_embeddings() for part in parts]
    return [weight for weight in weights if any(owner in outputs for owner, _ in weight.owners)]


def _without_aliased(
    model: nn.Module, weights: Sequence[Packable], aliased: Collection[Tensor]
) -> list[Packable]:
    left = [weight for weight in weights if weight.parameter() in aliased]
    counts = [sum(weight.parameter().numel() for weight in some) for some in (left, weights)]
    if counts[0] > MOST_UNPACKED * counts[1]:
        first = next(name for name, parameter in model.named_parameters() if parameter is left[0].parameter())
        warnings.warn(
            f"accelerate: {counts[0] / counts[1]:.0%} of the weights, such as {first}, are not packed, since "
            "something else shares their memory, such as a view, an earlier state_dict(), an array, another "
            "module or another process; first delete that, or accelerate a deepcopy of the model",
            stacklevel=5,
        )
    return [weight for weight in weights if weight not in left]


def _pack_each(
    model: nn.Module,
    parts: Sequence[Any],
    weights: Sequence[Packable],
    settings: Settings,
    calibration: Calibration,
    sharding: Sharding | None,
) -> Iterator[Packable]:
    rounded = [weight for weight in weights if is_rounded(weight.parameter())]
    rest = [weight for weight in weights if not is_rounded(weight.parameter())]
    for weight in rounded:
        weight.keep()
        yield weight
    heads, seen = _heads(parts, rest) if settings.bits else [], {}
    formats = choice.choose_formats(rest, settings, heads)
    if any(format != of_dtype(weight.parameter().dtype) for weight, format in formats.items()):
        if sharding:
            sharding.join()
        seen = calibration.observe(model, parts, rest, _heads(parts, rest))
    yield from choice.quantize(model, formats, heads, seen)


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
    aliased = aliased_parameters(model)
    weights = _without_aliased(model, weights, aliased)
    counts, trimmer = {weight: weight.parameter().numel() for weight in weights}, heap.Trimmer()
    is_slow = settings.bits or any(isinstance(weight.parameter(), Deferred) for weight in weights)
    rounds = settings.bits and not all(is_rounded(weight.parameter()) for weight in weights)
    bar = {
        "desc": f"Rounding to int{settings.bits}" if rounds else "Packing",
        "unit": "",
        "unit_scale": True,
    }
    if not is_slow:
        bar["disable"] = True  # False would override the user's TQDM_DISABLE
    with transformers.logging.tqdm(total=sum(counts.values()), **bar) as progress:
        for weight in _pack_each(model, parts, weights, settings, calibration, sharding):
            progress.update(counts[weight])
            trimmer.has_read(counts[weight])
    if sharding:
        sharding.join()
    _release_originals(model, aliased)


def round_again(model: nn.Module, parts: Sequence[Any], loaded: dict[Slot, tuple[Tensor, str]]) -> None:
    """Rounds these values as `accelerate` would with no batches of the user's. `parts` may read our own."""
    slots: dict[Packable, Slot] = {}
    for slot in loaded:
        owners = [(module, name) for module, name in slot.owners.items() if module.is_packed(name)]
        layers, old = [(m, type(m)) for m, _ in owners], slot.weight
        slots[Packable(layers, owners[0][1], old.transposed, old.kernel)] = slot
    formats = {weight: loaded[slot][1] for weight, slot in slots.items()}
    packed = {weight: weight.parameter() for weight in slots}

    def put(weight: Packable, parameter: Tensor) -> None:
        for module, _ in weight.owners:
            private.module_tables(module)[1][weight.name] = parameter

    try:
        for weight, slot in slots.items():
            put(weight, nn.Parameter(loaded[slot][0], False))
        heads = _heads(parts, slots)
        seen = Calibration(None, None, INT4 in formats.values()).observe(model, parts, [*slots], heads)
        with torch.inference_mode(False):
            list(choice.quantize(model, formats, heads, seen))
    finally:
        for weight, parameter in packed.items():
            put(weight, parameter)

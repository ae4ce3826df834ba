"""Chooses each weight's format, and which share input scales. docs/quantization.md has the reasons."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule.models.settings import Settings
from ferrule.models.weights import rounding
from ferrule.models.weights.calibration import Inputs
from ferrule.models.weights.formats import DTYPES, INT4, INT8, PANEL, depth, of_dtype
from ferrule.models.weights.packed import Packable
from ferrule.models.weights.rounding import Evidence

_LEAST_WINDOW, _LEAST_CHANNELS = 128, 16


def _bytes(weight: Packable, format: str) -> int:
    *_, count, outputs, inputs = 1, *weight.shape
    return count * (-(-outputs // PANEL) * PANEL * depth(format, inputs) + 4 * inputs)


def _bytes_in_q4_0(weight: Packable, is_head: bool) -> float:
    """llama.cpp keeps the head in Q6_K, or in Q8_0 at a width that 256 does not divide."""
    matrices = weight.matrices()
    bits = 4.5 if not is_head else 8.5 if matrices.shape[-1] % 256 else 6.5625
    return matrices.numel() * bits / 8


def _four_bit_formats(weights: Sequence[Packable], heads: Collection[Packable]) -> dict[Packable, str]:
    """The bytes that Q4_0 would take more go to the head, and then to the smallest weights."""
    formats: dict[Packable, str] = dict.fromkeys(weights, INT4)
    spare = sum(_bytes_in_q4_0(weight, weight in heads) - _bytes(weight, INT4) for weight in weights)
    mean = sum(weight.matrices().numel() for weight in weights) / max(len(weights), 1)
    small = [weight for weight in weights if weight.matrices().numel() < mean / 4 and weight not in heads]
    for weight in [*heads, *sorted(small, key=lambda weight: weight.matrices().numel())]:
        cost = _bytes(weight, INT8) - _bytes(weight, INT4)
        if cost <= spare:
            formats[weight], spare = INT8, spare - cost
    return formats


def _keeps_its_dtype(weight: Packable, settings: Settings) -> bool:
    """A convolution with few channels takes raw pixels or sound, whose faint detail the whole model rests on.
    With a small window, rounding its inputs would take longer than it saves."""
    return bool(weight.kernel) and (
        weight.parameter().shape[1] < _LEAST_CHANNELS
        or (bool(settings.bits) and weight.shape[1] < _LEAST_WINDOW)
    )


def choose_formats(
    weights: Sequence[Packable], settings: Settings, heads: Collection[Packable]
) -> dict[Packable, str]:
    usual = INT8 if settings.bits else settings.weights
    formats = {
        weight: usual
        if usual and not _keeps_its_dtype(weight, settings)
        else of_dtype(weight.parameter().dtype)
        for weight in weights
    }
    # A convolution's weight meets many pixels, so 4 bits would lose much and save no time.
    narrow = [weight for weight in weights if settings.bits == 4 and not weight.kernel]
    return formats | _four_bit_formats(narrow, heads)


def _recorded_offsets(model: nn.Module) -> dict[nn.Module, Tensor]:
    """Of each linear layer or convolution that a batch norm follows."""
    offsets: dict[nn.Module, Tensor] = {}
    for layer, norm in itertools.pairwise(model.modules()):
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and isinstance(
            norm, nn.BatchNorm1d | nn.BatchNorm2d
        ):
            mean, variance = norm.running_mean, norm.running_var
            if (
                mean is not None
                and variance is not None
                and len(mean) == (layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)
            ):
                bias = 0 if layer.bias is None else layer.bias.detach()
                offsets[layer] = (mean.float() - bias) / (variance.float() + norm.eps).sqrt()
    return offsets


def _bias_of(weight: Packable) -> Tensor | None:
    biases = (getattr(module, "bias", None) for module, _ in weight.owners)
    outputs = tuple(weight.shape[:-1])
    return next((b.detach() for b in biases if isinstance(b, Tensor) and b.shape == outputs), None)


def quantize(
    model: nn.Module,
    formats: Mapping[Packable, str],
    heads: Collection[Packable],
    seen: dict[Packable, Inputs],
) -> Iterator[Packable]:
    """Weights that take the same rows share their input scales, so that the rows are prepared once. It gives
    each weight once it is packed."""
    groups: dict[Packable, list[Packable]] = collections.defaultdict(list)
    for weight in formats:
        groups[seen[weight].first_user if weight in seen else weight].append(weight)
    offsets = _recorded_offsets(model)
    normalized = {m for part in model.modules() if isinstance(part, PreTrainedModel) for m in part.modules()}
    for first, group in groups.items():
        squares, scales = seen[group[0]].squares if group[0] in seen else None, None
        # A head's large columns meet its large inputs, so balancing it blindly does harm.
        is_blind_head = group[0] in heads and squares is None
        if any(formats[weight] not in DTYPES for weight in group) and not is_blind_head:
            scales = rounding.input_scales([weight.matrices() for weight in group], squares)
        typical = seen[first].typical(scales) if first in seen else None
        for weight in group:
            rows = seen.pop(weight).rows if weight in seen else None
            may_be_raw = weight.module not in normalized or bool(weight.kernel)
            evidence = Evidence(squares, rows, _bias_of(weight), offsets.get(weight.module), may_be_raw)
            # Feedback adds to the error of each weight alone, which is all that a lookup sees.
            if not any(isinstance(module, nn.Embedding) for module, _ in weight.owners):
                evidence = evidence._replace(typical=typical)
            weight.replace(rounding.round_matrices(weight.matrices(), formats[weight], scales, evidence))
            yield weight

"""How large an operator's outputs and gradients usually are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ferrule._check import gradients, memory
from ferrule._check.compare import NOISE, typical
from ferrule._check.inputs import draw_case, is_inexact, widened
from ferrule._check.progress import Progress
from ferrule._torch.definition import Definition

if TYPE_CHECKING:
    from ferrule._check.examine import Examination

_MEASURED_CASES = 12
# For an operator's outputs or its gradients, the largest typical size of each over some fixed cases.
_sizes: dict[tuple[Definition, bool], dict[str, float]] = {}


def _measured(examination: Examination, of_gradients: bool) -> Iterator[tuple[str, float]]:
    """The typical size of each output or gradient, where that is more than rounding has left."""
    has_reference = bool(examination.definition.reference)
    function = examination.call_reference if has_reference else examination.call
    wide, own = (
        gradients.first(examination, function, values)
        if of_gradients
        else examination.outputs(function, values)
        for values in map(examination.inputs.copies, (has_reference, False))
    )
    for (name, a), (_, b) in zip(wide, own, strict=True):
        if isinstance(a, torch.Tensor) and is_inexact(a) and a.dtype != torch.float4_e2m1fn_x2:
            found = typical(a)
            if found > NOISE or (a.dtype != b.dtype and typical(a - widened(b)) < found / 10):
                yield name.partition("[")[0], found


def size(examination: Examination, name: str) -> float:
    of_gradients, entry = name.startswith(gradients.GRADIENT), examination.entry
    key = examination.definition, of_gradients
    if key not in _sizes:
        sizes = _sizes[key] = {}
        for number in range(len(entry["samples"]), len(entry["samples"]) + _MEASURED_CASES):
            with contextlib.suppress(Exception, memory.TooLarge):
                other = examination.of(draw_case(entry, 0, number)[1])
                other.progress, other.reference_bytes = Progress(), memory.FOR_A_REFERENCE
                for label, found in _measured(other, of_gradients):
                    sizes[label] = max(found, sizes.get(label, 0))
    if usual := _sizes[key].get(name.partition("[")[0]):
        return min(4 * usual, 1)
    examination.progress.gap(f"small errors in {name}, which is near zero in every case")
    return 1

"""Runs a case again with the values that kernels get wrong. A right kernel may differ from its reference in
which results are NaN and which infinite, so only what a user would call wrong is a finding."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._check.compare import LOOSE, Outputs
from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import Placed, is_free, is_inexact
from ferrule._check.progress import Progress

KINDS = {
    "nan": "NaN",
    "infinities": "infinities",
    "zeros": "signed zeros",
    "ties": "ties",
    "large": "large magnitudes",
}
_LARGE = 400  # exp overflows at 89 in float32, and at 710 in float64


def _may_take(placed: Placed, kind: str, entry: dict[str, Any]) -> bool:
    """An author who says what a tensor holds has said what the kernel need not take."""
    tensor, span = placed.tensor, entry["ranges"].get(placed.name)
    is_in_range = not span or kind == "ties" or (kind == "zeros" and span[0] <= 0 <= span[1])
    return (
        tensor.is_floating_point()
        and tensor.element_size() > 1
        and tensor.numel() > 0
        and is_free(placed.name, entry)
        and is_in_range
    )


def _spoiled(values: Tensor, kind: str, rng: random.Random) -> Tensor:
    flat, generator = values.flatten().clone(), torch.Generator().manual_seed(rng.getrandbits(32))
    if kind == "large":
        return values * _LARGE
    if kind == "ties":
        return flat[torch.randint(min(len(flat), 3), values.shape, generator=generator)]
    if kind == "zeros":
        zeroed = torch.rand(values.shape, generator=generator) < rng.choice((0.3, 0.3, 1))
        return torch.where(zeroed, values * 0, values)
    special = math.nan if kind == "nan" else rng.choice((math.inf, -math.inf))
    flat[[rng.choice((0, -1, rng.randrange(len(flat)))) for _ in range(1 + len(flat) // 50)]] = special
    return flat.view(values.shape)


def _wrong(examination: Examination, name: str, got: Tensor, wanted: Tensor, kind: str) -> Tensor:
    if not got.is_floating_point():
        return examination.wrong(name, got, wanted) & (kind != "large")
    far, finite = examination.wrong(name, got, wanted, floor=LOOSE), got.double().isfinite()
    wanted = wanted.double()
    has_room = wanted.abs() < torch.finfo(got.dtype).max / 16
    if kind == "large":  # such inputs magnify rounding, so only an overflow counts
        return ~finite & has_room
    if kind == "nan":  # a NaN too many is at least seen
        return finite & (wanted.isnan() | far)
    return torch.where(wanted.isinf(), far & ~got.double().isnan(), has_room & far)


def _mismatches(examination: Examination, got: Outputs, kind: str) -> Iterator[tuple[int, Tensor | None]]:
    """For each output that agrees with neither form of the reference, the elements that do not."""
    usable = [
        wanted
        for wanted in examination.expected
        if not isinstance(wanted, Exception) and len(wanted) == len(got)
    ]
    for index, (name, value) in enumerate(got if usable else ()):
        forms = [wanted[index][1] for wanted in usable]
        if not isinstance(value, Tensor) or not all(isinstance(form, Tensor) for form in forms):
            continue
        masks = [_wrong(examination, name, value, form, kind) for form in forms if form.shape == value.shape]
        if not masks and kind != "large":
            yield index, None
        elif masks and (mask := torch.stack(masks).all(0)).any():
            yield index, mask


def _reached(examination: Examination, placed: Placed, index: int, like: Tensor) -> Tensor:
    """The elements of an output that depend on where the NaNs are. A reference may spread NaN further, as 0
    * NaN."""
    original, reached = placed.tensor.clone(), torch.zeros_like(like, dtype=torch.bool)
    for stand_in in (100.0, -100.0, 1.0):
        placed.replace(original.nan_to_num(stand_in))
        other = examination.guarded_run()[0][index][1]
        reached |= other != like if other.shape == like.shape else True
    placed.replace(original)
    return reached


def findings(
    ordinary: Examination, kind: str, rng: random.Random, progress: Progress, tiers: Sequence[str]
) -> Iterator[str]:
    """It changes the case's inputs, so it comes last."""
    entry, inputs = ordinary.entry, ordinary.inputs
    inputs.restore()
    progress.covers(*("floats" for placed in inputs.placed if is_inexact(placed.tensor)))
    chosen = [placed for placed in inputs.placed if _may_take(placed, kind, entry)]
    if not chosen:
        return
    chosen = chosen if kind in ("zeros", "ties") else [rng.choice(chosen)]
    for placed in chosen:
        placed.replace(_spoiled(placed.tensor, kind, rng))
    examination = ordinary.of(inputs)
    held = f"with {KINDS[kind]} in {', '.join(dict.fromkeys(placed.name for placed in chosen))}"
    for tier in tiers:
        progress.at(tier=tier, condition=held)
        ordinary.target.select(tier)
        try:
            got, strays = examination.guarded_run()
            yield from (f"{stray}, {held}" for stray in strays)
            if examination.own:  # which was written for ordinary numbers
                is_judged = examination.compares and kind in ("zeros", "ties")
                if (
                    is_judged
                    and not examination.reference_refuses()
                    and (problem := examination.disagreement(got))
                ):
                    yield f"wrong for {KINDS[kind]}: {held}, {problem}; `special_values` can leave these out"
                continue
            for index, mask in _mismatches(examination, got, kind) if examination.compares else ():
                (name, value), wanted = (
                    got[index],
                    next(w for w in examination.expected if isinstance(w, list))[index][1],
                )
                if mask is not None and kind == "nan":
                    inputs.restore()
                    mask &= _reached(examination, chosen[0], index, value)
                if mask is None or mask.any():
                    problem = examination.difference(name, value, wanted, wrong=mask)
                    yield f"wrong for {KINDS[kind]}: {held}, {problem}; `special_values` can leave these out"
                    return
        except Refused:  # to say so is not to be wrong
            return progress.covers(kind)
    is_unjudged = examination.own and kind not in ("zeros", "ties")
    if not (is_unjudged or (examination.compares and examination.reference_refuses())):
        progress.covers(kind)

"""Finite values on which a careless formula loses its accuracy."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ferrule._check import gradients
from ferrule._check.compare import LOOSE, TOLERANCES, Outputs
from ferrule._check.examine import Examination
from ferrule._check.inputs import Placed, is_free, widened
from ferrule._check.subject import Subject
from ferrule._check.yardstick import Yardstick

KINDS = {"tiny": "tiny values", "close": "close values", "huge": "large values", "halves": "halves"}
_NEEDS = {"huge": "large", "halves": "ties"}  # of `special_values`
_TINY = 1e-5, 1e-3, 1e-10, 1e-10, 1e-3, 1e-5, 3e-2, 1e-10
_HUGE = 30, 8, 1e3, 30, 1e5, 100, 1e3, 8
_PAST_INT32 = 5e9
_OFFSETS = {8: 1e6, 4: 1e3, 2: 16}  # by the bytes of a float: its square leaves little of the spread


def free_floats(examination: Examination) -> list[Placed]:
    return [
        placed
        for placed in examination.inputs.placed
        if placed.tensor.dtype in TOLERANCES
        and placed.tensor.numel()
        and is_free(placed.name, examination.entry)
    ]


def _halves(values: Tensor, examination: Examination, generator: torch.Generator) -> Tensor:
    """Among other values, and also over each power of two that an argument might scale them by."""
    scales = [v for v in examination.inputs.values if type(v) is float and math.frexp(v)[0] == 0.5]
    units = torch.tensor([1.0, *scales, *(1 / scale for scale in scales)])
    halves = (values * 3).floor() + 0.5
    halves *= units[torch.randint(len(units), values.shape, generator=generator)]
    return halves.where(torch.rand(values.shape, generator=generator) < 0.75, values * 3)


def _spoil(examination: Examination, kind: str, number: int) -> list[Placed]:
    """Changes all the tensors that may be changed, or in odd cases one of them."""
    ranges, free = examination.entry["ranges"], free_floats(examination)
    allowed = [
        p
        for p in free
        if not (kind == "huge" and p.name in ranges) and not (kind == "halves" and p.tensor.is_complex())
    ]
    chosen = [allowed[number // 2 % len(allowed)]] if number % 2 and allowed else allowed
    # With a factor, one fused multiply-add would be off by thousands there.
    is_alone = len(free) == 1 and not any(type(value) is float for value in examination.inputs.values)
    for placed in allowed:
        values, dtype = widened(placed.tensor), placed.tensor.dtype
        low, high = ranges.get(placed.name, (-math.inf, math.inf))
        if kind == "halves":
            generator = torch.Generator().manual_seed(number)
            is_chosen = any(placed is other for other in chosen)
            new = _halves(values, examination, generator) if is_chosen else torch.ones_like(values)
            new = new.where((low <= new) & (new <= high), values)
        elif not any(placed is other for other in chosen):
            continue
        elif kind == "tiny":
            least = min(max(0, low), high)
            factor = _TINY[number % 8] * (1e-3 if dtype.to_real() == torch.float64 else 1)
            new = least + (values - least) * max(factor, 1e-3 * (dtype == torch.float16))
        elif kind == "huge":
            factor = _PAST_INT32 if is_alone and number % 8 == 6 else _HUGE[number % 8]
            new = values * min(factor, 30 if dtype == torch.float16 else math.inf)
        else:
            offset = _OFFSETS[dtype.to_real().itemsize]
            if placed.name in ranges:
                middle = 1 if low < 1 < high else (low + 3 * high) / 4
                new = middle + (values - middle) / offset
            else:
                new = 1 + values / offset if number % 8 == 6 else values + offset * (-1) ** (number // 4)
        placed.replace(new)
    return chosen


def _wrong_at_halves(examination: Examination, got: Outputs) -> str | None:
    """Only where the halves stay exact, as they do if float64 changes nothing, and then for many of them."""
    wide, own = examination.expected
    if isinstance(wide, Exception) or isinstance(own, Exception) or examination.first_difference(own, wide):
        return None
    if examination.own:
        return examination.first_difference(got, wide)
    for (name, a), (_, b) in zip(got, wide, strict=False):
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
            wrong = examination.wrong(name, a, b, floor=LOOSE)
            if a.dtype in TOLERANCES:
                wrong &= b.isfinite()
            if wrong.sum() > wrong.numel() / 50:
                return examination.difference(name, a, b, wrong=wrong)
    return None


def findings(kind: str, subject: Subject, number: int) -> Iterator[str]:
    words, allowed = KINDS[kind], subject.entry.get("special_values", [*_NEEDS.values()])
    if subject.compares and "floats" in subject.progress.covered:
        subject.seeks(words)
    if not subject.op.definition.reference or not allowed or _NEEDS.get(kind, allowed[0]) not in allowed:
        return

    def find(examination: Examination) -> str | None:
        if not (chosen := _spoil(examination, kind, number)):
            return None
        held = f"with {words} in {', '.join(dict.fromkeys(placed.name for placed in chosen))}"
        subject.progress.at(condition=held)
        yardstick = Yardstick(examination) if subject.compares and kind != "halves" else None
        for _ in subject.tiers(held) if subject.compares else ():
            got, harm = examination.guarded_run()
            if harm:
                return f"{harm[0]}, {held}"
            if (
                problem := yardstick.problem(got, kind == "tiny")
                if yardstick
                else _wrong_at_halves(examination, got)
            ):
                return f"wrong for {words}: {held}, {problem}"
        if not yardstick or yardstick.wanted:
            subject.progress.covers(words)
        has_slope = gradients.are_own(subject) and kind != "halves" and not examination.own
        if has_slope and (problem := gradients.hard_problem(examination, kind == "tiny")):
            return f"wrong gradient for {words}: {held}, {problem}"
        return None

    if subject.compares or gradients.are_own(subject):
        yield from subject.confirmed(subject.small(f"{kind} {number}", number), find)

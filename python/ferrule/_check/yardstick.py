"""Judges results of hard inputs. A kernel may lose what the reference loses in the inputs' own dtypes, and
what the problem loses when its inputs move by a few roundings."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ferrule._check.compare import TOLERANCES, Outputs, typical
from ferrule._check.inputs import is_inexact, widened
from ferrule._torch.signature import map_tensors, tensors

if TYPE_CHECKING:
    from ferrule._check.examine import Examination

_PROBES = 4
_ROUNDINGS = 16  # by which a probe moves an input of 32 bits or more; a narrower one moves by one
_TIMES_MOVED, _TIMES_LOST, _SLACK = 4, 16, 4
_EXACT_INTEGERS = 1 << 20  # a larger one is rounded on its way to a float


def _moved(value: Any, step: float, generator: torch.Generator) -> Any:
    def move(t: Tensor) -> Tensor:
        factors = torch.rand(t.shape, generator=generator, dtype=torch.float64) * 2 - 1
        if t.dtype in TOLERANCES:
            return (widened(t) * (1 + step * factors)).to(t.dtype)
        if t.dtype in (torch.int32, torch.int64):
            return t - (t.double() / _EXACT_INTEGERS * factors.abs()).to(t.dtype)
        return t

    rng = random.Random(generator.initial_seed())
    if type(value) is float:
        return value * (1 - min(step, 2e-7) * rng.random())
    if type(value) is int:
        return value - int(value / _EXACT_INTEGERS * rng.random())
    return map_tensors(move, value)


class Yardstick:
    def __init__(
        self, examination: Examination, compute: Callable[[list[Any]], Outputs] | None = None
    ) -> None:
        """`compute` gives the reference's outputs, unless it is their derivatives that are judged."""
        self.examination, self.inputs, self.of_outputs = examination, examination.inputs, compute is None
        self.compute = compute or functools.partial(examination.outputs, examination.call_reference)
        wide = self.attempt(self.inputs.copies(True))
        self.is_wide, self.wanted = bool(wide), wide or self.own

    def attempt(self, values: list[Any]) -> Outputs:
        try:
            return self.compute(values)
        except Exception:
            return []

    @functools.cached_property
    def own(self) -> Outputs:
        return self.attempt(self.inputs.copies(False))

    @functools.cached_property
    def probes(self) -> list[Outputs]:
        floats = {t.dtype for t in tensors(self.inputs.values) if t.dtype in TOLERANCES} or {torch.float32}
        step = max(torch.finfo(d).eps * (_ROUNDINGS if d.to_real().itemsize > 2 else 1) for d in floats)
        generators = (torch.Generator().manual_seed(seed) for seed in range(_PROBES))
        moved = ([_moved(v, step, g) for v in self.inputs.copies(self.is_wide)] for g in generators)
        return [*filter(None, map(self.attempt, moved))]

    @functools.cached_property
    def narrow(self) -> list[Outputs]:
        """Nothing is wider than float64, so a formula that cancels there is known by its loss in float32."""
        halved = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        if not any(t.dtype in halved for t in tensors(self.inputs.values)):
            return []
        values = [
            map_tensors(lambda t: t.to(halved.get(t.dtype, t.dtype)), v) for v in self.inputs.copies(False)
        ]
        return [*filter(None, [self.attempt(values)])]

    def forms(self, index: int, outcomes: list[Outputs]) -> list[Any]:
        return [outcome[index][1] for outcome in outcomes if len(outcome) == len(self.wanted)]

    def is_settled(self, index: int) -> bool:
        """Whether no rounding changes an output's sizes, or its value if that is not a float tensor."""
        wanted = self.wanted[index][1]
        for form in self.forms(index, [self.own, *self.probes]):
            if not isinstance(form, Tensor) or not isinstance(wanted, Tensor):
                if tensors([form, wanted]) or form != wanted:
                    return False
            elif form.shape != wanted.shape or not (is_inexact(form) or torch.equal(form, wanted)):
                return False
        return True

    def wrong(self, index: int, got: Tensor, is_relative: bool, floor: float, scale: float | None) -> Tensor:
        examination, (name, wanted) = self.examination, self.wanted[index]
        wanted, limits = widened(wanted.detach()), torch.finfo(got.dtype)
        counts = wanted.abs() < limits.max / 16
        size = typical(wanted[counts])
        wrong = counts & examination.far(got, wanted, max(size, scale or 0), _SLACK, floor)
        if not wrong.any() or not self.is_settled(index):
            return wrong & False
        lost, moved = (
            [(widened(form.detach()) - wanted).abs() for form in self.forms(index, outcomes)]
            for outcomes in ([self.own, *self.narrow] if is_relative else [self.own], self.probes)
        )
        for errors in (*lost, *moved):
            counts &= errors.isfinite()
        loss, movement = (
            max((errors.where(counts, 0).max().item() for errors in group), default=0)
            for group in (lost, moved)
        )
        allowed = _TIMES_LOST * loss + _TIMES_MOVED * movement + limits.tiny
        # What is left of a cancellation has no size of its own. An entry's tolerance is for the usual sizes.
        is_relative &= size > 16 * movement and not examination.chosen_tolerance(got.dtype)
        if scale is None:
            scale = 0 if is_relative else examination.usual_size(name)
        is_near = (widened(got.detach()) - wanted).abs() <= allowed
        return counts & ~is_near & examination.far(got, wanted, max(size, scale), _SLACK, floor)

    def problem(
        self, got: Outputs, is_relative: bool = False, floor: float = 0, scale: float | None = None
    ) -> str | None:
        """With `is_relative`, results that are all small must be as exact as ordinary ones."""
        examination = self.examination
        if len(got) != len(self.wanted):
            return None
        if examination.own and self.of_outputs:
            problem = examination.first_difference(got, self.wanted)
            others = [self.own, *self.probes] if problem else []
            return None if any(examination.first_difference(o, self.wanted) for o in others) else problem
        for index, ((name, value), (_, wanted)) in enumerate(zip(got, self.wanted, strict=True)):
            is_alike = (
                isinstance(value, Tensor) and isinstance(wanted, Tensor) and value.shape == wanted.shape
            )
            if is_alike and is_inexact(value) and value.dtype != torch.float4_e2m1fn_x2:
                wrong = self.wrong(index, value, is_relative, floor, scale)
                if problem := examination.difference(name, value, wanted, wrong=wrong):
                    return problem
            elif (problem := examination.difference(name, value, wanted, _SLACK)) and self.is_settled(index):
                return problem
        return None

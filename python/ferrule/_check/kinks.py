"""Gradients at zeros, at the corners of activations and at ties. There the reference's is one choice among
many, so any between its slopes on either side is right."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ferrule._check import gradients
from ferrule._check.compare import Outputs, position
from ferrule._check.examine import Examination
from ferrule._check.hard import free_floats
from ferrule._check.inputs import as_real, widened
from ferrule._check.subject import Subject
from ferrule._torch.signature import tensors

_CORNERS = 0, 0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 6
_STEP, _FLOOR, _SINGULAR, _RANDOM_PROBES, _SUSPECTS = 1e-6, 1e-3, 1e7, 4, 3
_STYLES = "zeros", "corners", "rows of zeros", "equal tensors"

Move = Callable[[int, Tensor], Tensor]  # of a leaf's number and its real parts


def _spoil(examination: Examination, number: int) -> None:
    style, free = _STYLES[(number + number // 4) % 4], free_floats(examination)
    generator = torch.Generator().manual_seed(number)
    given = [v for v in examination.inputs.values if type(v) is float and math.isfinite(v)]
    corners = torch.tensor([*_CORNERS, *given, *given, *(-v for v in given)], dtype=torch.float64)
    for placed in free:
        values = widened(placed.tensor)
        if style == "corners":
            new = corners[torch.randint(len(corners), values.shape, generator=generator)].to(values.dtype)
        elif style == "equal tensors":
            new = next(p.tensor for p in free if p.tensor.shape == values.shape)
            new = widened(new) if new.is_complex() == values.is_complex() else values
        else:
            shape = (*values.shape[:-1], 1)[: values.ndim] if style == "rows of zeros" else values.shape
            share = 0.5 if style == "rows of zeros" else 0.3 if number < 4 else 0.1
            new = values * (torch.rand(shape, generator=generator) > share)
        if span := examination.entry["ranges"].get(placed.name):
            new = new.where((span[0] <= new.real) & (new.real <= span[1]), values)
        placed.replace(new)


def _nearby(examination: Examination, move: Move) -> list[Tensor]:
    """The reference's gradients a small step away."""
    values, names = examination.inputs.copies(True), {p.name for p in gradients.differentiable(examination)}
    given = zip(examination.signature.arguments, values, strict=True)
    leaves = [
        t
        for p, value in given
        if p.name in names
        for t in tensors(value)
        if t.is_floating_point() or t.is_complex()
    ]
    for index, parts in enumerate(map(as_real, leaves)):
        parts += _STEP * move(index, parts)
    return [as_real(grad) for _, grad in gradients.first(examination, examination.call_reference, values)]


def _moves(count: int) -> Iterator[Move]:
    """Those that an author's choice stands for: all to one side, or the first or the last of equals ahead."""

    def ramp(t: Tensor) -> Tensor:
        return torch.linspace(0, 1, t.numel(), dtype=t.dtype).view(t.shape)

    def noise(seed: int, index: int, t: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(seed * count + index)
        return torch.rand(t.shape, generator=generator, dtype=t.dtype) * 2 - 1

    for sign in (1, -1):
        yield lambda index, t, s=sign: s * (index + 1 + ramp(t) / 2)  # type: ignore[misc]
        yield lambda index, t, s=sign: s * (count - index + 1 - ramp(t) / 2)  # type: ignore[misc]
        for seed in range(_RANDOM_PROBES):
            yield lambda index, t, s=sign, n=seed: s * noise(n, index, t)  # type: ignore[misc]


def _one_element(leaf: int, at: tuple[int, ...], sign: int, index: int, t: Tensor) -> Tensor:
    move = torch.zeros_like(t)
    if index == leaf:
        move[at] = sign
    return move


def _outside(examination: Examination, index: int, name: str, got: Tensor, slopes: Tensor) -> str | None:
    """`slopes` has the reference's gradient here, and then at each point nearby."""
    low, high, wide = slopes.amin(0), slopes.amax(0), got.double()
    known = slopes.isfinite().all(0)
    wrong = known & examination.wrong(name, got, wide.clamp(low, high).where(known, 0), 4, _FLOOR)
    for _ in range(min(int(wrong.sum()), _SUSPECTS)):
        at = tuple(position(wrong))
        wrong[at] = False
        sides = [
            _nearby(examination, functools.partial(_one_element, index, at, s))[index][at] for s in (1, -1)
        ]
        least, most = min(low[at], *sides), max(high[at], *sides)
        # Where the kinks of many elements add up, the probes have not met the extremes.
        margin = 4 * (most - least - (sides[0] - sides[1]).abs())
        nearest = slopes[0].nan_to_num(0, 0, 0)
        nearest[at] = wide[at].clamp(least - margin, most + margin)
        if examination.wrong(name, got, nearest, 4, _FLOOR)[at]:
            span = f"from {least:.6g} to {most:.6g}"
            return f"{name}{list(at)} is {wide[at]:.6g}, and the reference's slopes lie {span}"
    # Equal maxima may share a gradient in any way, but each cannot have all of it.
    sums, noise = (
        slopes.flatten(1).sum(1) if got.ndim else slopes,
        slopes[0].norm() + slopes[0].abs().sum() / 16,
    )
    noise = noise * max(
        _FLOOR, 16 * torch.finfo(got.dtype).eps, *examination.chosen_tolerance(got.dtype) or ()
    )
    is_steady = known.all() and sums.max() - sums.min() < noise / 16 and (high - low).max() > noise
    if is_steady and (wide.sum() - sums[0]).abs() > 4 * noise:
        return f"{name} adds up to {wide.sum():.6g}, and the reference's to {sums[0]:.6g} on every side"
    return None


def _problem(examination: Examination, got: Outputs) -> str | None:
    wide, own = (
        gradients.first(examination, examination.call_reference, examination.inputs.copies(widen))
        for widen in (True, False)
    )
    if not examination.first_of_pairs(got, wide, 4) or any(
        g[g.isfinite()].abs().gt(_SINGULAR).any() for _, g in wide
    ):
        return None
    here = [[as_real(widened(grad)) for _, grad in form] for form in (wide, own)]
    around = [*here, *(_nearby(examination, move) for move in _moves(len(got)))]
    for index, (name, grad) in enumerate(got):
        if not grad.numel():
            continue
        lost = ~grad.isfinite() & wide[index][1].isfinite() & own[index][1].isfinite()
        if problem := examination.difference(name, grad, wide[index][1], wrong=lost):
            return problem
        slopes = torch.stack([grads[index] for grads in around])
        if problem := _outside(
            examination, index, name, as_real(grad), slopes.where(as_real(grad).isfinite(), math.nan)
        ):
            return problem
    return None


def findings(subject: Subject, number: int) -> Iterator[str]:
    style, allowed = (
        _STYLES[(number + number // 4) % 4],
        subject.entry.get("special_values", ["zeros", "ties"]),
    )
    needs = {"zeros"} if "zeros" in style else {"zeros", "ties"}
    if not gradients.are_own(subject) or not needs <= {*allowed}:
        return

    def find(examination: Examination) -> str | None:
        if not gradients.differentiable(examination):
            return None
        _spoil(examination, number)
        subject.progress.at(condition=f"with {style}")
        # Where the results differ already, as at a tie, so may their gradients.
        if subject.compares and examination.disagreement(examination.guarded_run()[0]):
            return None
        with contextlib.suppress(RuntimeError):
            if problem := _problem(examination, gradients.of_kernel(examination)):
                return f"wrong gradient at a kink: with {style}, {problem}"
        return None

    yield from subject.confirmed(subject.small(f"kinks {number}", number), find)

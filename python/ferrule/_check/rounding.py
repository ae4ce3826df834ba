"""A 16-bit result that is always cut short lies within any tolerance, but biases all that follows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ferrule._check.compare import Outputs

_FEWEST, _FEWEST_TIES, _NEARLY_ALL = 48, 8, 0.97


def _step(values: Tensor, towards: Tensor | float) -> Tensor:
    return torch.nextafter(values, torch.as_tensor(towards).to(values.dtype).expand_as(values))


def _habit(got: Tensor, exact: Tensor, own: Tensor) -> str | None:
    usual = exact.double().abs().clamp(torch.finfo(got.dtype).tiny, torch.finfo(got.dtype).max) == exact.abs()
    got, exact, own = got[usual], exact[usual], own[usual]
    differs = got != own
    if differs.sum() < _FEWEST_TIES:
        return None
    if exact.itemsize == 2:  # the reference rounds in any case, so only the share that moves can tell
        is_half = abs(differs.float().mean() - 0.5) < 0.06 and len(own[differs].unique()) > 2 * _FEWEST
        return (
            "are rounded towards zero"
            if is_half and torch.equal(got[differs], _step(own, 0)[differs])
            else None
        )
    nearest = exact.to(got.dtype)
    below = nearest.where(nearest <= exact, _step(nearest, -math.inf))
    above = nearest.where(nearest >= exact, _step(nearest, math.inf))
    inwards, outwards = below.where(exact > 0, above), above.where(exact > 0, below)
    is_tie = exact - below.double() == above.double() - exact
    habits = {
        "are rounded towards zero": (inwards, _FEWEST),
        "are rounded down": (below, _FEWEST),
        "are rounded up": (above, _FEWEST),
        "go away from zero at a tie": (outwards.where(is_tie, nearest), _FEWEST_TIES),
    }
    for words, (rounded, fewest) in habits.items():
        telling = (rounded != nearest) & (own == nearest)
        is_followed = (
            min((got == rounded)[part].float().mean() for part in (telling, own == nearest)) > _NEARLY_ALL
        )
        if is_followed and len(exact[telling].unique()) >= fewest:
            return words
    return None


def problem(got: Outputs, expected: list[Outputs | Exception]) -> str | None:
    wide, own = expected
    if isinstance(wide, Exception) or isinstance(own, Exception):
        return None
    for (name, value), (_, exact), (_, rounded) in zip(got, wide, own, strict=False):
        if not all(isinstance(t, Tensor) and t.shape == value.shape for t in (value, exact, rounded)):
            continue
        is_short = value.dtype == rounded.dtype and value.dtype in (torch.bfloat16, torch.float16)
        if is_short and exact.is_floating_point() and (habit := _habit(value, exact, rounded)):
            return f"the elements of {name} {habit}, where the reference's go to the nearest, or the even one"
    return None

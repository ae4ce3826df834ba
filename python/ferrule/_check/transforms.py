"""Checks the rules that an entry gives for forward mode and for vmap."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferrule._check.examine import Examination, Outputs
from ferrule._check.inputs import is_inexact
from ferrule._torch.signature import map_tensors, tensors


def _tangents(examination: Examination, function: Callable[[list[Any]], Any], widen: bool) -> Outputs:
    generator = torch.Generator().manual_seed(0)

    def dual(t: Tensor) -> Tensor:  # with a tangent that every float format holds exactly
        real, imaginary = torch.randint(-8, 9, (2, *t.shape), generator=generator) / 4
        tangent = torch.complex(real, imaginary) if t.is_complex() else real
        return forward_ad.make_dual(t, tangent.to(t.dtype)) if is_inexact(t) else t

    with forward_ad.dual_level():
        outputs = examination.outputs(
            function, [map_tensors(dual, value) for value in examination.inputs.copies(widen)]
        )
        return [
            (
                name,
                forward_ad.unpack_dual(t).tangent if isinstance(t, Tensor) and is_inexact(t) else None,
            )
            for name, t in outputs
        ]


def _jvp_problem(examination: Examination) -> str | None:
    got, problems = _tangents(examination, examination.call, False), []
    for widen in (True, False):
        pairs = zip(got, _tangents(examination, examination.call_reference, widen), strict=True)
        differences = (
            examination.difference(name, a, torch.zeros_like(a) if b is None else b, 4)
            for (name, a), (_, b) in pairs
            if a is not None
        )
        problems.append(next(filter(None, differences), None))
        if not problems[-1]:
            return None
    return problems[0]


def _vmap_problem(examination: Examination) -> str | None:
    """The first tensor alone is batched, and then all. A second sample has its floats halved."""
    params, entry = examination.signature.arguments, examination.entry
    fixed = {
        *entry["ranges"],
        *entry.get("draw", ()),
        *(name for c in entry["clauses"] for name in c["elements"]),
    }
    given = [i for i, value in enumerate(examination.inputs.values) if isinstance(value, Tensor)]
    for batched in ({*given[:1], *(i for i in given if params[i].written)}, set(given)) if given else ():
        samples = [examination.inputs.copies(False) for _ in range(2)]
        for i in batched:
            if samples[1][i].is_floating_point() and params[i].name not in fixed:
                samples[1][i] /= 2
        values = [
            torch.stack([a, b]) if i in batched else a for i, (a, b) in enumerate(zip(*samples, strict=True))
        ]
        dims = tuple(0 if i in batched else None for i in range(len(values)))
        got = torch.vmap(
            lambda *each: tensors([v for _, v in examination.outputs(examination.call, list(each))]), dims
        )(*values)
        first, second = (
            [pair for pair in examination.outputs(examination.call, s) if isinstance(pair[1], Tensor)]
            for s in samples
        )
        for whole, (name, a), (_, b) in zip(got, first, second, strict=True):
            if problem := examination.difference(name, whole, torch.stack([a, b]), 4):
                return problem
    return None


def findings(examination: Examination) -> Iterator[str]:
    definition = examination.definition
    checks = [("wrong tangent", _jvp_problem)] * bool(definition.tangents and definition.reference)
    checks += [("wrong under vmap", _vmap_problem)] * bool(
        definition.vmap and "nondeterministic_seeded" not in definition.tags
    )
    for kind, check in checks:
        try:
            problem = check(examination)
        except Exception as error:
            problem = f"it raised {error!r}"
        if problem:
            yield f"{kind}: {problem}"

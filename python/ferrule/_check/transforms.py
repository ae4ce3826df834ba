"""Checks the rules that an entry gives for forward mode and for vmap."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferrule._check.compare import Outputs
from ferrule._check.examine import Examination
from ferrule._check.inputs import is_inexact
from ferrule._check.targets import Fault
from ferrule._torch.definition import Definition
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


_OTHER_SAMPLES: dict[str, Callable[[Tensor], Tensor]] = {
    "other values": lambda t: t / 2,
    "zeros": torch.zeros_like,
    "negated values": torch.neg,
    "large values": lambda t: t * 1e4,
    "NaN": lambda t: t.where(torch.rand(t.shape) < 0.5, math.nan),
    "only NaN": lambda t: torch.full_like(t, math.nan),
    "infinities": lambda t: torch.full_like(t, math.inf),
    "negative infinities": lambda t: torch.full_like(t, -math.inf),
}


def _tensor_outputs(examination: Examination, values: list[Any]) -> Outputs:
    return [pair for pair in examination.outputs(examination.call, values) if isinstance(pair[1], Tensor)]


def _batch_problem(examination: Examination, batched: set[int], kind: str) -> str | None:
    """A sample between two of another kind, against a call of each. Of hard ones only the harm is judged."""
    params, entry = examination.signature.arguments, examination.entry
    fixed = {*entry["ranges"], *entry.get("draw", ()), *(n for c in entry["clauses"] for n in c["elements"])}

    def changed(name: str, t: Tensor) -> Tensor:
        if name in fixed or t.element_size() == 1:
            return t
        if is_inexact(t):
            return _OTHER_SAMPLES[kind](t)
        return t.flatten().roll(1).view(t.shape)

    torch.manual_seed(0)
    sample, other = (examination.inputs.copies(False) for _ in range(2))
    for i in batched:
        other[i] = map_tensors(functools.partial(changed, params[i].name), other[i])
    values = [_stacked(other[i], value) if i in batched else value for i, value in enumerate(sample)]
    values = [map_tensors(torch.clone, value) for value in values]
    try:
        of_other = _tensor_outputs(examination, other)
    except RuntimeError:  # a kernel may refuse such values
        return None
    dims = tuple(0 if i in batched else None for i in range(len(values)))
    got = torch.vmap(lambda *each: [v for _, v in _tensor_outputs(examination, list(each))], dims)(*values)
    alone = _tensor_outputs(examination, sample)
    if examination.own:
        middle = [(name, whole[1]) for whole, (name, _) in zip(got, alone, strict=True)]
        return examination.first_difference(middle, alone)
    for whole, (name, a), (_, b) in zip(got, alone, of_other, strict=True):
        if problem := examination.difference(name, whole[1], a, 4):
            return f"between samples that hold {kind}, {problem}"
        if kind == "other values" and (problem := examination.difference(name, whole, _stacked(b, a), 4)):
            return problem
    return None


def _stacked(outer: Any, inner: Any) -> Any:
    if isinstance(inner, list | tuple):
        return [*map(_stacked, outer, inner)]
    return None if inner is None else torch.stack([outer, inner, outer])


def _vmap_problem(examination: Examination, number: int) -> str | None:
    """The first tensor alone is batched, and then all that can be. Cases take turns at the hard values."""
    params, batchable = examination.signature.arguments, examination.definition.batchable
    given = [
        i
        for i, value in enumerate(examination.inputs.values)
        if (params[i].name in batchable and tensors(value) if batchable else isinstance(value, Tensor))
        and (isinstance(value, Tensor) or len(tensors(value)) == len(value))
    ]
    if not given:
        return None
    first = {given[0], *(i for i in given if params[i].written)}
    trials = [(first, "other values")] if first != {*given} else []
    ordinary, *hard = _OTHER_SAMPLES
    trials += [({*given}, kind) for kind in (ordinary, hard[number % len(hard)])]
    return next(filter(None, (_batch_problem(examination, *trial) for trial in trials)), None)


def jvp_obstacle(entry: dict[str, Any], definition: Definition) -> str | None:
    if not definition.reference:
        return "for lack of a reference"
    if definition.compare:
        return "since the order of its results is free"
    return "since it has `surrogate_gradients`" if entry.get("surrogate_gradients") else None


def findings(examination: Examination, number: int) -> Iterator[str]:
    definition = examination.definition
    checks: dict[str, Callable[[Examination], str | None]] = {}
    if definition.tangents and not jvp_obstacle(examination.entry, definition):
        checks["wrong tangent"] = _jvp_problem
    if (definition.vmap or definition.batchable) and not definition.is_random:
        checks["wrong under vmap"] = functools.partial(_vmap_problem, number=number)
    for kind, check in checks.items():
        try:
            problem = check(examination)
        except Fault:
            raise
        except Exception as error:
            problem = f"it raised {error!r}"
        if problem:
            yield f"{kind}: {problem}"

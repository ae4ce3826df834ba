"""Cases in which one dimension is very long: past any buffer on the stack, or past 2^31 elements."""

from __future__ import annotations

import contextlib
import random
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule._check import memory
from ferrule._check.compare import LOOSE, Outputs
from ferrule._check.draw import Drawer, Drawn, Undrawable
from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import Inputs, is_free
from ferrule._check.progress import Progress
from ferrule._check.targets import Target
from ferrule._torch.operator import Operator
from ferrule._torch.signature import map_tensors, tensors

_LENGTHS = [1 << bits for bits in range(9, 18, 2)]
_PAST_16_BITS = 72_000  # for a contract that ends before the last of those
_MOST_SECONDS = {"kernel": 0.8, "reference": 0.4}  # that the next length may be expected to take
_POOLS = (1, 2, 2, 3), (1, 2, 4, 8, 16, 32, 64)
_TILE = 3072  # not a power of two, so an offset that wraps lands elsewhere in it


class _TooMany(Undrawable):
    """The contract allows the length, but the tensors would have too many elements."""


def dimensions(entry: dict[str, Any]) -> list[str]:
    """The names that a draw chooses, and that a tensor's size depends on."""
    patterns = [p["pattern"] or "" for p in (*entry["arguments"], *entry["results"])]
    words = set(re.findall(r"\w+", " ".join(patterns).replace("...", "ellipsis")))
    return [
        name
        for name, facts in entry["names"].items()
        if facts["type"] in ("i", "[i")
        and not facts["value"]
        and name.removeprefix("each_" * facts.get("each", 0)) in words
    ]


def _draw(
    op: Operator, entry: dict[str, Any], name: str, length: int, seed: int, preferred: dict[str, Any]
) -> Drawn:
    low, high = entry["ranges"].get(name, (length, length))
    pinned = {name: [length] if entry["names"][name]["type"] == "[i" else length}
    is_allowed = False
    for pool in _POOLS if low <= length <= high else ():
        drawer = Drawer(entry, op.definition, random.Random(f"{seed} {name}"), pool, 1 << 22)
        drawer.favoured = [length]
        with contextlib.suppress(Undrawable):
            return drawer.draw(pinned, preferred, 200)
        is_allowed |= drawer.met_contract
    raise _TooMany if is_allowed else Undrawable


def _garbled(examination: Examination, got: Outputs) -> str | None:
    """Long sums drift and close choices flip, so only many results that are far off count."""
    if examination.own:
        return examination.disagreement(got)
    problem = None
    for wanted in examination.expected:
        if isinstance(wanted, Exception):
            continue
        for (name, a), (_, b) in zip(got, wanted, strict=False):
            if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape and a.numel():
                wrong = examination.wrong(name, a, b, floor=LOOSE) & b.to(torch.complex128).isfinite()
                if wrong.float().mean() > 0.05:
                    problem = examination.difference(name, a, b, wrong=wrong)
                    break
        else:
            return None
    return problem


def _not_compared(examination: Examination) -> str | None:
    try:
        if examination.reference_refuses():
            return f"the reference raised {examination.expected[-1]!r}"
    except memory.TooLarge as error:
        return str(error)
    return None


def _garbled_in_reverse(examination: Examination, length: int) -> str | None:
    """Of a maximum's two places, one is in the later half."""
    for placed in examination.inputs.placed:
        if is_free(placed.name, examination.entry) and placed.tensor.element_size() > 1:
            placed.restore()
            placed.replace(placed.tensor.flip([d for d, n in enumerate(placed.tensor.shape) if n >= length]))
    examination = examination.of(examination.inputs)
    with contextlib.suppress(Refused):
        return None if _not_compared(examination) else _garbled(examination, examination.guarded_run()[0])
    return None


def _is_slow(who: str, now: dict[str, float], before: dict[str, float], share: float = 1) -> bool:
    growth = min(max(now[who] / max(before.get(who, 0), 1e-9), 4), 16)
    return now[who] * growth > share * _MOST_SECONDS[who]


def long_findings(
    op: Operator, entry: dict[str, Any], name: str, seed: int, target: Target, progress: Progress
) -> Iterator[str]:
    compares = bool(op.definition.reference)
    first = {n: facts["choices"][0] for n, facts in entry["names"].items() if facts["choices"]}
    before: dict[str, float] = {}
    for length in _LENGTHS:
        longer, is_last = f"{name} of {length} or more", length == _LENGTHS[-1]
        try:
            try:
                drawn = _draw(op, entry, name, length, seed, first)
            except Undrawable:
                if not is_last:
                    raise
                drawn = _draw(op, entry, name, length := _PAST_16_BITS, seed, first)
            inputs = Inputs(op.definition, entry, drawn, None, seed)
            examination = Examination(op, entry, inputs, target, progress, memory.FOR_A_REFERENCE)
        except _TooMany:
            return progress.gap(f"{longer}, where the tensors are too large")
        except Undrawable:  # a bound of the contract's is no gap
            if name in entry["ranges"]:
                progress.gap(f"{name} outside its `ranges`")
            return
        held = f"with {name} = {length}"
        progress.at(names=drawn.summary(), condition=held)
        try:
            got, _, problems = examination.two_runs()
        except Refused:
            return progress.gap(f"{longer}, which the kernel refused")
        if compares and not problems:
            if reason := _not_compared(examination):
                compares = False
                progress.gap(f"values for {longer}, where {reason}")
            elif problem := _garbled(examination, got) or (
                is_last and _garbled_in_reverse(examination, length)
            ):
                problems = [f"disagrees with reference: {problem}"]
        if problems:
            yield from (f"{problem}, {held}" for problem in problems)
            return
        if is_last:
            return
        if compares and _is_slow("reference", progress.seconds, before):
            compares = False
            progress.gap(f"values for {name} above {length}, where the reference is slow")
        # The simulator is slow for every kernel, and has cases of its own for what grows with a dimension.
        if _is_slow("kernel", progress.seconds, before, 1 if target.is_cpu else 0.25):
            return progress.gap(f"{name} above {length}, where the kernel is slow")
        before = dict(progress.seconds)


def _repeats(whole: Any, tile: Any) -> bool:
    """Whether `whole` is `tile` over and over along one dimension, by its first, middle and last copies."""
    if not isinstance(whole, Tensor) or whole.shape == tile.shape:
        return False
    (dim, *others) = [d for d, (m, n) in enumerate(zip(whole.shape, tile.shape, strict=True)) if m != n]
    if others or whole.shape[dim] % tile.shape[dim]:
        return False
    copies = whole.unflatten(dim, (-1, tile.shape[dim])).unbind(dim)
    picked = (copies[0], copies[len(copies) // 2], copies[-1])
    return all(
        torch.allclose(copy.cdouble(), tile.cdouble(), LOOSE, LOOSE, equal_nan=True) for copy in picked
    )


def large_findings(
    op: Operator, entry: dict[str, Any], name: str, seed: int, target: Target, progress: Progress
) -> Iterator[str]:
    """The inputs are a small case's, repeated. A result that repeats with two copies must do so with all."""
    narrowest = {
        n: min(facts["choices"], key=lambda choice: getattr(getattr(torch, choice, None), "itemsize", 99))
        for n, facts in entry["names"].items()
        if facts["choices"] and facts["type"] == "d"
    }
    try:
        drawn = _draw(op, entry, name, _TILE, seed, narrowest)
        examination = Examination(
            op, entry, Inputs(op.definition, entry, drawn, None, seed), target, progress
        )
        doubled = drawn.resized(name, 2)
    except (Undrawable, RuntimeError):
        return progress.gap(f"a large {name}, which the contract rules out")

    def outputs(copies: int) -> Outputs:
        values = drawn.resized(name, copies)
        likes = iter(tensors(values))

        def repeated(t: Tensor) -> Tensor:
            counts = [m // max(n, 1) for m, n in zip(next(likes).shape, t.shape, strict=True)]
            return t.repeat(counts) if counts else t.clone()

        pairs = zip(examination.inputs.restore(), values, strict=True)
        return examination.outputs(
            examination.call,
            [map_tensors(repeated, small) if tensors(small) else new for small, new in pairs],
        )

    try:
        once, twice = outputs(1), outputs(2)
        pairs = zip(
            tensors([drawn.values, [v for _, v in once]]),
            tensors([doubled, [v for _, v in twice]]),
            strict=True,
        )
        growing = [small for small, large in pairs if large.numel() == 2 * small.numel() > 0]
        copies = (1 << 31) // max((t.numel() for t in growing), default=1 << 31) + 2
        needed = copies * sum(t.nbytes for t in growing)
        if not growing or any(
            large.numel() > 2 * small.numel()
            for small, large in zip(
                tensors([v for _, v in once]), tensors([v for _, v in twice]), strict=True
            )
        ):
            return progress.gap(f"a large {name}, since the tensors do not grow in proportion to it")
        if needed > memory.most_bytes():
            return progress.gap(f"a large {name}, which needs {needed / 2**30:.0f} GiB")
        progress.at(
            names=f"{drawn.summary()}, and then {name} = {copies * _TILE}", condition="past 2^31 elements"
        )
        got = outputs(copies)
    except RuntimeError as error:
        return progress.gap(f"a large {name}, which was refused ({error})")
    for (label, whole), (_, tile), (_, pair) in zip(got, once, twice, strict=True):
        if not _repeats(pair, tile):
            progress.gap(f"the values of {label} for a large {name}, which cannot be predicted")
        elif not _repeats(whole, tile):
            yield f"wrong past 2^31 elements: {label} is not a small case's, repeated; use 64-bit offsets"

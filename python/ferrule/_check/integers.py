"""Integers over their whole range: past what 8, 16 or 32 bits hold, and what a float or a double does."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from ferrule._check import memory, sanitize, scaling
from ferrule._check.compare import LOOSE, Outputs
from ferrule._check.examine import Examination
from ferrule._check.inputs import is_free, is_inexact
from ferrule._check.subject import Subject
from ferrule._check.yardstick import Yardstick
from ferrule._torch.encoding import check_shapes
from ferrule._torch.signature import map_tensors, tensors

_WIDTHS = 63, 35, 18, 27, 63, 56, 33, 63
_DTYPES = "int64", "int32", "int64", "int32", "int16", "int64", "uint8", "int8"
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_SECONDS, _MOST_ELEMENTS = 1, 1 << 20


def _drawn(like: Tensor, bits: int, is_signed: bool, is_first: bool, rng: random.Random) -> Tensor:
    """A quarter lie at a power of two or just short of one. None is 0 or -1, by which a division may trap."""
    limits = torch.iinfo(like.dtype)
    bits = min(bits, limits.max.bit_length())

    def one() -> int:
        edge = 1 << rng.choice((bits, bits, rng.randint(2, bits)))
        size = edge - rng.randrange(2) if rng.random() < 0.25 else max(rng.getrandbits(bits), 2)
        is_negative = is_signed and limits.min < 0 and rng.random() < 0.5
        return max(-size, limits.min + (not is_first)) if is_negative else min(size, limits.max)

    pool = [one() for _ in range(min(like.numel(), 512))]
    values = pool + rng.choices(pool, k=like.numel() - len(pool))
    return torch.tensor(values, dtype=like.dtype).view(like.shape)


def _spoil(examination: Examination, number: int, rng: random.Random) -> list[str]:
    """The tensors, or in odd cases one of them or one number. A clause may refuse what they then hold."""
    entry, inputs, bits = examination.entry, examination.inputs, _WIDTHS[number % 8]
    taken = {*entry["ranges"], *entry.get("draw", ())}
    free = [
        p for p in inputs.placed if p.tensor.dtype in _INTEGERS and p.tensor.numel() and p.name not in taken
    ]
    checks_elements = examination.target.is_cpu
    free = [p for p in free if is_free(p.name, entry) or (checks_elements and number % 2)]
    taken |= {*scaling.dimensions(entry)}
    params = examination.signature.arguments
    numbers = [i for i, p in enumerate(params) if p.code == "i" and p.name not in taken]
    if numbers and (not free or (number % 2 and rng.random() < 0.5)):
        index = rng.choice(numbers)
        inputs.values[index] = (1 << min(bits, 61)) + rng.randrange(1, 100)
        return [params[index].name]
    chosen = [rng.choice(free)] if free and number % 2 else free
    for placed in chosen:
        placed.replace(_drawn(placed.tensor, bits, is_free(placed.name, entry), placed is free[0], rng))
    return [placed.name for placed in chosen]


def _is_allowed(examination: Examination) -> bool:
    """Whether the contract takes the numbers, and the results are still small."""
    definition, values = examination.definition, examination.inputs.restore()
    try:
        check_shapes(definition.native, definition.signature.arguments, values)
    except RuntimeError:
        return False
    with contextlib.suppress(RuntimeError):  # sizes that depend on data
        shapes = [map_tensors(lambda t: t.to("meta"), value) for value in values]
        results = definition.describe(torch.device("meta"), *shapes) if definition.describe else ()
        return sum(t.numel() for t in tensors([results])) < _MOST_ELEMENTS
    return True


def _overflowed(yardstick: Yardstick, names: list[str]) -> list[Tensor | None]:
    """For each integer output, where the reference has wrapped. A kernel may then be more right than it."""
    params, values = yardstick.examination.signature.arguments, yardstick.inputs.copies(True)
    values = [
        map_tensors(Tensor.double, v) if p.name in names else v for p, v in zip(params, values, strict=True)
    ]
    masks: list[Tensor | None] = []
    outcome = yardstick.attempt(values)
    for index, (_, wanted) in enumerate(yardstick.wanted):
        (form,) = yardstick.forms(index, [outcome]) or [None]
        is_alike = isinstance(form, Tensor) and isinstance(wanted, Tensor) and form.shape == wanted.shape
        is_told = is_alike and form.is_floating_point() and not is_inexact(wanted)
        masks.append((form - wanted.double()).abs() > 2 + form.abs() / 1024 if is_told else None)
    return masks


def _problem(yardstick: Yardstick, got: Outputs, overflowed: list[Tensor | None]) -> str | None:
    examination = yardstick.examination
    if examination.own or len(got) != len(yardstick.wanted):
        return examination.first_difference(got, yardstick.wanted)
    rest = list(got)
    for index, ((name, value), (_, wanted)) in enumerate(zip(got, yardstick.wanted, strict=True)):
        is_alike = isinstance(value, Tensor) and isinstance(wanted, Tensor) and value.shape == wanted.shape
        if not is_alike or is_inexact(value):
            continue
        wrong, excused = examination.wrong(name, value, wanted), overflowed[index]
        for form in yardstick.forms(index, [yardstick.own]) if wrong.any() else ():
            wrong &= form.shape == wanted.shape and torch.equal(form, wanted)
        if problem := examination.difference(
            name, value, wanted, wrong=wrong if excused is None else wrong & ~excused
        ):
            return problem
        rest[index] = name, wanted
    return yardstick.problem(rest, floor=LOOSE / 4)


def findings(subject: Subject, number: int) -> Iterator[str]:
    if not subject.compares or not subject.entry.get("special_values", True):
        return
    rng = subject.rng(f"integers {number}")

    def find(examination: Examination) -> str | None:
        if not (names := _spoil(examination, number, rng)):
            return None
        held = f"with large integers in {', '.join(dict.fromkeys(names))}"
        slow = "some large integers, which took too long"
        if not _is_allowed(examination):
            return None
        subject.progress.at(condition=held, if_hang=slow)
        if not all(is_free(name, subject.entry) for name in names):
            with memory.bounded(memory.FOR_A_REFERENCE):
                examination.guarded_run()  # a reference need not survive what a clause refuses
        with memory.briefly(_SECONDS):
            yardstick = Yardstick(examination)
            overflowed = _overflowed(yardstick, names)
        # A sanitizer would report a signed sum that wraps just as the reference's does.
        if not yardstick.wanted or (sanitize.is_active() and _WIDTHS[number % 8] > 18):
            return None
        for _ in subject.tiers(held):
            subject.progress.at(condition=held, if_hang=slow)
            got, harm = examination.guarded_run()
            if problem := next(iter(harm), None) or _problem(yardstick, got, overflowed):
                return f"wrong for large integers: {held}, {problem}; `ranges` can leave these out"
        return None

    preferred = subject.choices(number, [_DTYPES[number % 8]])
    yield from subject.confirmed(
        subject.taken(f"integers {number}", [(2, 3, 5, 9, 16, 33, 67)], preferred), find
    )

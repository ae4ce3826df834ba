"""The sizes at which a kernel takes another path: round ones, and two long ones at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator

from ferrule._check import gradients, scaling
from ferrule._check.compare import LOOSE
from ferrule._check.draw import Undrawable
from ferrule._check.examine import Examination, Refused, Schedule
from ferrule._check.subject import Subject
from ferrule._check.yardstick import Yardstick

_ALL_ROUND = (4, 8, 16, 16, 32, 32, 64, 64, 128, 256), (1, 2, 4, 8, 16)
_SWEPT = 8, 16, 24, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096
_FEWER = 16, 32, 64, 96, 128, 256, 1024
_IN_EVERY_DTYPE = 32, 64, 128, 256
_PAIRS = (261, 259), (1031, 1029)
_OTHERS = (1, 2, 2, 3), (1, 2, 4, 8, 16, 32, 64)
_SLOW = 0.04  # seconds


def _problem(subject: Subject, held: str, floor: float, examination: Examination) -> str | None:
    yardstick = Yardstick(examination) if subject.compares else None
    for _ in subject.tiers(held):
        if yardstick:
            got, harm = examination.guarded_run(schedule=Schedule(2, 1))
        else:
            got, _, harm = examination.two_runs()
        if harm:
            return f"{harm[0]}, {held}"
        if yardstick and (problem := yardstick.problem(got, floor=floor)):
            return f"disagrees with reference: {problem}, {held}"
    return None


def _is_slow(subject: Subject) -> bool:
    return max(subject.progress.seconds.values()) > _SLOW


def round_findings(subject: Subject, number: int) -> Iterator[str]:
    """All sizes are round at once. A device's ordinary cases see to that."""
    if not subject.op.definition.backends or subject.target.aligns:
        return

    def find(examination: Examination) -> str | None:
        if problem := _problem(subject, "with round sizes", 0, examination):
            return problem
        problem = gradients.hard_problem(examination) if gradients.are_own(subject) else None
        return problem and f"wrong gradient: {problem}, with round sizes"

    yield from subject.confirmed(
        subject.taken(f"round {number}", _ALL_ROUND, subject.choices(number), 1 << 16), find
    )


def sweep_findings(subject: Subject, name: str) -> Iterator[str]:
    """One dimension takes each round size, while the others stay small."""
    counts = [len(facts["choices"]) for facts in subject.entry["names"].values() if facts["type"] == "d"]
    has_few = len(scaling.dimensions(subject.entry)) <= 4
    dtypes = min(max(counts, default=1), 4) if has_few else 1
    for index, length in enumerate(_SWEPT if has_few else _FEWER):
        find = functools.partial(_problem, subject, f"with {name} = {length}", 0)
        for turn in range(index, index + max(dtypes * (length in _IN_EVERY_DTYPE), 1)):
            with contextlib.suppress(Undrawable, Refused):
                key = f"sweep {name} {length}"
                drawn = subject.draw(key, _OTHERS, 1 << 18, subject.choices(turn), {name: length})
                for problem in subject.confirmed(drawn, find):
                    yield problem
                    return
                if _is_slow(subject) and _IN_EVERY_DTYPE[-1] * subject.target.is_cpu <= length < _SWEPT[-1]:
                    return subject.progress.gap(f"round sizes of {name} above {length}, where it is slow")


def _pairs(subject: Subject) -> list[tuple[str, str]]:
    """Those that share a tensor come first."""
    entry = subject.entry
    names = [n for n in scaling.dimensions(entry) if entry["ranges"].get(n, _PAIRS[0])[1] >= _PAIRS[0][1]]
    patterns = [
        {*re.findall(r"\w+", (p["pattern"] or "").replace("...", "ellipsis"))}
        for p in (*entry["arguments"], *entry["results"])
    ]
    return sorted(
        itertools.combinations(names, 2), key=lambda pair: -sum({*pair} <= words for words in patterns)
    )


def pair_findings(subject: Subject, number: int) -> Iterator[str]:
    pairs = _pairs(subject) if subject.op.definition.backends and subject.target.is_cpu else []
    if number >= len(pairs):
        return
    for lengths in _PAIRS:
        pinned = dict(zip(pairs[number], lengths, strict=True))
        held = "with " + " and ".join(f"{name} = {length}" for name, length in pinned.items())
        drawn = subject.draw(f"pair {number}", _OTHERS, 1 << 22, subject.choices(0), pinned)
        if problems := [*subject.confirmed(drawn, functools.partial(_problem, subject, held, LOOSE / 4))]:
            yield from problems
            return
        if max(subject.progress.seconds.values()) > _SLOW / 4:  # the next may take sixteen times as long
            return

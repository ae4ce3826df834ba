"""An operator's cases, and the checks that each one gets."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ferrule._check import (
    fakes,
    fences,
    gradients,
    hard,
    integers,
    kinks,
    launches,
    memory,
    scaling,
    sizes,
    special,
    state,
    targets,
    transforms,
)
from ferrule._check.draw import Drawn, Undrawable
from ferrule._check.examine import IN_LOCKSTEP, Examination, Refused, Schedule
from ferrule._check.gradients import GRADIENT
from ferrule._check.inputs import draw_case
from ferrule._check.progress import Progress
from ferrule._check.subject import Subject
from ferrule._check.targets import Target
from ferrule._torch.registry import operator_named

_REDRAWS = 100
_REDRAWS_FOR_MEMORY = 5  # each may fill all that a reference is allowed
_FEWEST_FOR_SWEEPS = 24  # cases; whoever asks for fewer is in a hurry
_THREADS = 2, 3, 7, 19
# The numbered cases that look for one kind of fault, and for how many ordinary cases there is one.
_FOCUSED: dict[str, tuple[Callable[[Subject, int], Iterable[str]], int]] = {
    **{kind: (functools.partial(hard.findings, kind), 6) for kind in hard.KINDS},
    "kinks": (kinks.findings, 6),
    "second": (gradients.second_findings, 12),
    "round": (sizes.round_findings, 6),
    "pair": (sizes.pair_findings, 6),
    "twice": (state.twice_findings, 12),
    "leak": (state.leak_findings, 12),
    "callers": (state.caller_findings, 12),
    "integers": (integers.findings, 6),  # last, since a right kernel may not return from them
}
_BY_DIMENSION = {"sweep": sizes.sweep_findings, "launch": launches.findings}


@dataclass(frozen=True)
class Options:
    command: list[str]  # the start of a reproducer
    ops: list[str]
    cases: int
    case: str | None
    tier: str | None
    seed: int
    timeout: float
    device: str = "cpu"
    large: bool = False
    host: str | None = None


def draw_examination(
    entry: dict[str, Any],
    seed: int,
    number: int,
    target: Target = targets.CURRENT_TIER,
    progress: Progress | None = None,
    is_tiny: bool = False,
) -> tuple[Drawn, Examination]:
    """A kernel may have rules that no contract can state. So that most cases still run, three in four are
    drawn again while the reference refuses them, or is too large for them."""
    op, is_sample = operator_named(entry["name"]), number < len(entry["samples"]) and not is_tiny
    allowed = memory.most_bytes() if is_sample else memory.FOR_A_REFERENCE
    for redraw in range(_REDRAWS if op.definition.backends and number % 4 != 3 else 1):
        drawn, inputs = draw_case(entry, seed, number, redraw, target.aligns, is_tiny)
        examination = Examination(op, entry, inputs, target, progress, allowed)
        if progress:
            progress.at(names=drawn.summary())
        try:
            if not op.definition.backends or not examination.reference_refuses():
                break
        except memory.TooLarge:
            if is_sample or redraw >= _REDRAWS_FOR_MEMORY:
                break
    return drawn, examination


class Cases:
    def __init__(self, entry: dict[str, Any], options: Options, target: Target, progress: Progress) -> None:
        self.entry, self.options, self.target, self.progress = entry, options, target, progress
        self.op, self.tiers = operator_named(entry["name"]), target.variants
        self.kinds = entry.get("special_values", list(special.KINDS))
        self.has_kernel = bool(self.op.definition.backends)
        self.looks_within = self.has_kernel and target.is_cpu and target.is_pytorch  # at threads and memory
        self.subject = Subject(self.op, entry, target, progress, options.seed)

    def names(self) -> list[str]:
        """Numbers, and then those that look for one kind of fault."""
        count, dimensions = self.options.cases, scaling.dimensions(self.entry) * self.has_kernel
        names = [*map(str, range(count))]
        if self.looks_within:
            names += [f"race:{number}" for number in range(count // 6)]
        names += [f"large:{name}" for name in dimensions if self.options.large]
        if not self.target.is_pytorch:
            return names
        for kind in (
            (["sweep"] if count >= _FEWEST_FOR_SWEEPS else [])
            + (["launch"] if not self.target.is_cpu else [])
            + ["long"]
        ):
            names += [f"{kind}:{name}" for name in dimensions[: count // 4]]
        for name in dimensions[count // 4 :]:
            self.progress.gap(f"a long {name}")
        return names + [f"{kind}:{n}" for kind, (_, every) in _FOCUSED.items() for n in range(count // every)]

    def refusal(self, examination: Examination, error: Refused) -> Iterator[str]:
        definition = self.op.definition
        may_refuse = not definition.native.steps[0] or definition.native.steps[2]
        if examination.reference_refuses() and self.has_kernel if definition.reference else may_refuse:
            self.progress.send(("refused", None))
        else:
            yield f"refused inputs that the contract allows: {error}"

    def ordinary(self, number: int) -> Iterator[str]:
        progress, target = self.progress, self.target
        drawn, examination = draw_examination(self.entry, self.options.seed, number, target, progress)
        schedule = Schedule(_THREADS[number % len(_THREADS)], number // len(_THREADS) % 2)
        try:
            for tier in self.tiers:
                progress.at(tier=tier)
                target.select(tier)
                yield from examination.kernel_findings(schedule)
        except Refused as error:
            yield from self.refusal(examination, error)
            return
        if target.is_pytorch:
            yield from fakes.findings(examination)
        elif not examination.compares:
            yield from examination.host_findings()
        yield from gradients.findings(examination)
        if target.is_pytorch:
            yield from transforms.findings(examination, number)
        if self.looks_within:
            fences.run(examination, number % 4 != 3, progress, self.tiers)
        if self.has_kernel and self.kinds:
            rng = random.Random(f"{self.options.seed} {number}")
            yield from special.findings(
                examination, self.kinds[number % len(self.kinds)], rng, progress, self.tiers
            )
        progress.covers(*((name, str(value).removeprefix("torch.")) for name, value in drawn.names.items()))
        progress.send(("ran", None))

    def race(self, number: int) -> Iterator[str]:
        try:
            _, examination = draw_examination(
                self.entry, self.options.seed, number, self.target, self.progress, True
            )
            yield from examination.kernel_findings(Schedule(2, IN_LOCKSTEP))
        except (Undrawable, Refused):
            return
        self.progress.covers("races")

    def focused(self, find: Callable[[Subject, Any], Iterable[str]], which: int | str) -> Iterator[str]:
        """A contract may rule out such a case, and a kernel may refuse it."""
        with contextlib.suppress(Undrawable, Refused, memory.TooLarge):
            yield from find(self.subject, which)

    def findings(self, case: str) -> Iterable[str]:
        kind, _, which = case.rpartition(":")
        self.progress.at(case=case, tier=self.tiers[-1], names="")
        self.target.select(self.tiers[-1])
        if kind in ("", "race") and which.isdigit():
            return (self.race if kind else self.ordinary)(int(which))
        if kind in _FOCUSED and which.isdigit():
            return self.focused(_FOCUSED[kind][0], int(which))
        if kind not in ("long", "large", *_BY_DIMENSION) or which not in self.entry["names"]:
            return [f"not checked: it has no case {case}"]
        if kind in _BY_DIMENSION:
            return self.focused(_BY_DIMENSION[kind], which)
        find = scaling.long_findings if kind == "long" else scaling.large_findings
        return find(self.op, self.entry, which, self.options.seed, self.target, self.progress)

    def gaps(self) -> Iterator[str]:
        definition, covered = self.op.definition, self.progress.covered
        for name, facts in self.entry["names"].items():
            # One that names another variable shows as a dtype.
            missed = [
                c for c in facts["choices"] if c not in self.entry["names"] and (name, c) not in covered
            ]
            if missed:
                yield f"{name} = {', '.join(missed)}"
        missed = [words for kind, words in special.KINDS.items() if kind not in covered]
        if missed and self.has_kernel and "floats" in covered:
            yield ", ".join(missed)
        if self.looks_within and "races" not in covered:
            yield "races, since no tiny case ran"
        for name in dict.fromkeys(name for formula in definition.formulas for name in formula.inputs):
            if GRADIENT + name not in covered:
                yield GRADIENT + name
        if definition.tangents and (obstacle := transforms.jvp_obstacle(self.entry, definition)):
            yield f"its `jvp`, {obstacle}"
        yield from (kind for kind in self.subject.sought if kind not in covered)

    def run(self) -> None:
        for case in self.names() if self.options.case is None else [self.options.case]:
            try:
                for text in self.findings(case):
                    self.progress.send(("finding", text))
            except Undrawable as error:
                self.progress.send(
                    ("finding", f"no inputs satisfy the contract; add `samples` or `ranges` ({error})")
                )
                return
            except targets.Untried as error:
                self.progress.gap(str(error))
            except memory.TooLarge as error:
                self.progress.gap(f"the rest of case {case} ({self.progress.place.names}), where {error}")
            if not case.isdigit() and self.options.case:
                self.progress.send(("ran", None))
        for gap in self.gaps() if self.options.case is None else ():
            self.progress.gap(gap)

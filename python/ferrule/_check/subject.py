"""Draws and repeats the cases that look for one kind of fault."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule._check import memory
from ferrule._check.draw import Drawer, Drawn, Undrawable
from ferrule._check.examine import Examination
from ferrule._check.inputs import Inputs
from ferrule._check.progress import Progress
from ferrule._check.targets import Target
from ferrule._torch.operator import Operator

# No size is 1, where a result often cancels to nothing but rounding. No sum is long enough to drift.
_SMALL, _MOST_ELEMENTS = ((2, 3, 4, 5, 8, 9, 16, 19, 33, 40), (1, 2, 3, 4, 16, 32, 64)), 1 << 13
_REDRAWS, _CONFIRMATIONS = 6, 3


@dataclass
class Subject:
    op: Operator
    entry: dict[str, Any]
    target: Target
    progress: Progress
    seed: int
    sought: dict[str, None] = field(default_factory=dict)  # each is a gap until it is covered

    @property
    def compares(self) -> bool:
        return bool(self.op.definition.reference and self.op.definition.backends)

    def seeks(self, what: str) -> None:
        self.sought[what] = None

    def rng(self, key: str) -> random.Random:
        return random.Random(f"{self.seed} {self.entry['name']} {key}")

    def choices(self, turn: int, liked: Sequence[str] = ()) -> dict[str, Any]:
        """Each name takes its choices in turn, of those that are liked if it has any."""
        preferred = {}
        for name, facts in self.entry["names"].items():
            if choices := [choice for choice in liked if choice in facts["choices"]] or facts["choices"]:
                preferred[name] = choices[turn % len(choices)]
        return preferred

    def draw(
        self,
        key: str,
        pools: Sequence[Sequence[int]],
        most: int,
        preferred: dict[str, Any],
        lengths: dict[str, int] | None = None,
    ) -> Drawn:
        """From the first pool of sizes that the contract takes."""
        pinned: dict[str, Any] = {}
        for name, length in (lengths or {}).items():
            low, high = self.entry["ranges"].get(name, (length, length))
            if not low <= length <= high:
                raise Undrawable
            pinned[name] = [length] if self.entry["names"][name]["type"] == "[i" else length
        for pool in pools:
            with contextlib.suppress(Undrawable):
                return Drawer(self.entry, self.op.definition, self.rng(key), pool, most).draw(
                    pinned, preferred, 160
                )
        raise Undrawable

    def examine(self, drawn: Drawn, variant: int = 0) -> Examination:
        """Each variant has other elements."""
        seed = self.rng(f"{self.progress.place.case} {variant}").getrandbits(32)
        self.progress.at(names=drawn.summary())
        inputs = Inputs(self.op.definition, self.entry, drawn, None, seed)
        return Examination(self.op, self.entry, inputs, self.target, self.progress, memory.FOR_A_REFERENCE)

    def taken(
        self, key: str, pools: Sequence[Sequence[int]], preferred: dict[str, Any], most: int = _MOST_ELEMENTS
    ) -> Drawn:
        """A case that the operator does not refuse."""
        for redraw in range(_REDRAWS):
            with contextlib.suppress(RuntimeError, Undrawable):
                drawn = self.draw(key + "'" * redraw, pools, most << redraw // 2, preferred)
                examination = self.examine(drawn)
                if not self.op.definition.backends and examination.reference_refuses():
                    continue
                examination.call(examination.inputs.values)
                return drawn
        raise Undrawable

    def small(self, key: str, number: int) -> Drawn:
        """Three in four are in float32, where a loss of accuracy shows best."""
        is_plain = number % 4 != 3
        liked = ["float32", "complex64"] if is_plain else ["float64", "complex128", "bfloat16", "float16"]
        return self.taken(key, _SMALL, self.choices(number if is_plain else number // 4, liked))

    def tiers(self, condition: str) -> Iterator[None]:
        """Selects each in turn. A device's orders of threads are for the ordinary cases."""
        for tier in self.target.variants if self.target.is_cpu else self.target.variants[-1:]:
            self.progress.at(tier=tier, condition=condition)
            self.target.select(tier)
            yield

    def confirmed(self, drawn: Drawn, find: Callable[[Examination], str | None]) -> Iterator[str]:
        """A right kernel may land on the other side of a step once. A fault shows for other elements too."""
        if find(self.examine(drawn)):
            others = (find(self.examine(drawn, 1 + variant)) for variant in range(_CONFIRMATIONS))
            if problem := next(filter(None, others), None):
                yield problem

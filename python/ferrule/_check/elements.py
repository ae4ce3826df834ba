"""Finds elements that satisfy a contract's clauses on them."""

from __future__ import annotations

import collections
import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from ferrule._runtime.abi import Refusal
from ferrule._torch import symbolic

if TYPE_CHECKING:
    from ferrule._check.draw import Drawer

Clause = dict[str, Any]
Elements = dict[str, list[Any]]
_ROUNDS, _REPAIRS = 12, 60


def _refusal(clauses: list[Clause]) -> Refusal:
    text = " and ".join(clause["text"] for clause in clauses)
    refusal = Refusal(f"{text} holds for no elements that were tried")
    refusal.clause = text
    return refusal


def _has_subscripts(clause: Clause) -> bool:
    return any(part != tensor for part, (tensor, _) in clause.get("parts", {}).items())


class _Search:
    """For a group of tensors that clauses tie together."""

    def __init__(self, drawer: Drawer, names: list[str], clauses: list[Clause]) -> None:
        self.drawer, self.rng = drawer, drawer.rng
        self.clauses = [clause for clause in clauses if not clause.get("sums")]
        self.on_sums = [clause for clause in clauses if clause.get("sums")]
        self.given: dict[str, torch.Tensor] = {name: drawer.scope[name] for name in names}
        self.known = (
            [value for value in drawer.scope.values() if type(value) is int] + drawer.literals + [0, 1]
        )

    def element(self, name: str, is_whole: bool = False) -> Any:
        rng, dtype = self.rng, self.given[name].dtype
        is_favoured = self.drawer.favoured and rng.random() < 0.75
        bound = rng.choice(self.drawer.favoured if is_favoured else self.known)
        span = self.drawer.entry["ranges"].get(name)
        value: Any = rng.choice(
            (bound - 1, bound, rng.randint(-2, abs(bound) + 1), rng.randint(-2, abs(bound) + 1))
        )
        if dtype.is_floating_point:
            value = (
                value
                if is_whole
                else rng.uniform(*span)
                if span
                else rng.gauss(0, 1) * rng.choice((1, 1, bound))
            )
            return torch.tensor(value, dtype=dtype).item()
        value = rng.randint(math.ceil(span[0]), int(span[1])) if span else value
        return (
            value % 2
            if dtype == torch.bool
            else min(max(value, torch.iinfo(dtype).min), torch.iinfo(dtype).max)
        )

    def holds(self, clause: Clause, row: dict[str, Any]) -> bool:
        return symbolic.maybe(functools.partial(self.drawer.evaluate, clause["code"], **row)) is not False

    def by_rows(self) -> Elements:
        """Where each position stands alone, a few valid rows serve for all."""
        rows = [{name: self.element(name) for name in self.given} for _ in range(300)]
        valid = [row for row in rows if all(self.holds(clause, row) for clause in self.clauses)]
        count = next(iter(self.given.values())).numel()
        if count and not valid:
            raise _refusal(self.clauses)
        rows = self.rng.choices(valid, k=count) if count else []
        return {name: [row[name] for row in rows] for name in self.given}

    def places(self, tensor: str, subscripts: str) -> torch.Tensor:
        like = self.given[tensor]
        return torch.arange(like.numel()).view(like.shape)[self.drawer.evaluate(subscripts)]

    def positions(self, clause: Clause) -> list[tuple[int, ...]]:
        """For each time that the clause must hold, where each of its parts is in its tensor."""
        parts = [self.places(*part) for part in clause["parts"].values()]
        if len({part.shape for part in parts if part.ndim}) > 1:
            raise _refusal([clause])
        return list(zip(*(part.flatten().tolist() for part in torch.broadcast_tensors(*parts)), strict=True))

    def repair(self, clause: Clause, rows: list[tuple[int, ...]], values: Elements, turn: int) -> bool:
        """Says whether the clause held already."""
        parts = [(part, tensor) for part, (tensor, _) in clause["parts"].items()]

        def holds(row: tuple[int, ...]) -> bool:
            return self.holds(
                clause, {part: values[tensor][at] for (part, tensor), at in zip(parts, row, strict=True)}
            )

        broken = [row for row in rows if not holds(row)]
        places = sorted({at for row in rows for at in row})
        if broken and len(parts) == 2 and parts[0][1] == parts[1][1] and len(places) < 2 * len(rows):
            # Neighbours are compared, as in cu[:-1] <= cu[1:]. Other clauses may have set the ends.
            flat = values[parts[0][1]]
            low, high = sorted((flat[places[0]], flat[places[-1]]))
            inside = [
                flat[at]
                if low <= flat[at] <= high
                else self.rng.randint(math.ceil(low), max(int(high), math.ceil(low)))
                for at in places
            ]
            for at, value in zip(places, sorted(inside, reverse=turn % 3 == 2), strict=True):
                flat[at] = value
        for row in broken:
            for _ in range(_REPAIRS):
                if holds(row):
                    break
                (_, tensor), at = self.rng.choice(list(zip(parts, row, strict=True)))
                values[tensor][at] = self.element(tensor, len(parts) == 1 and self.rng.random() < 0.9)
        return not broken

    def by_repairs(self) -> Elements:
        work = sorted(
            ((clause, self.positions(clause)) for clause in self.clauses),
            key=lambda pair: len(pair[0]["parts"]),
        )
        values = {}
        for name, like in self.given.items():
            values[name] = self.rng.choices(
                [self.element(name) for _ in range(min(like.numel(), 300))] or [0], k=like.numel()
            )
        for turn in range(_ROUNDS):
            if all([self.repair(clause, rows, values, turn) for clause, rows in work]):  # noqa: C419  (all must run)
                return values
        raise _refusal(self.clauses)

    def rows(self, clause: Clause, values: Elements) -> list[dict[str, Any]]:
        """For each time that a clause on sums must hold, the value of each part."""
        sums, rest = {}, {}
        for part, (tensor, subscripts) in clause["parts"].items():
            if part in clause["sums"]:
                sums[part] = sum(
                    values[tensor][at] for at in self.places(tensor, subscripts).flatten().tolist()
                )
            else:
                rest[part] = tensor, subscripts
        return [
            sums | {part: values[rest[part][0]][at] for part, at in zip(rest, row, strict=True)}
            for row in (self.positions(clause | {"parts": rest}) if rest else [()])
        ]

    def spread(self, lack: int, tensor: str, places: list[int], values: Elements) -> None:
        """Adds it to those elements, as far as the other clauses let each move."""
        ties: dict[int, list[tuple[Clause, list[tuple[str, str, int]]]]] = collections.defaultdict(list)
        for clause in self.clauses:
            for row in self.positions(clause):
                parts = [
                    (part, t, at) for (part, (t, _)), at in zip(clause["parts"].items(), row, strict=True)
                ]
                for at in {at for _, t, at in parts if t == tensor}:
                    ties[at].append((clause, parts))
        for share in (2 / len(places), 4 / len(places), 1) if places else ():
            most = math.ceil(abs(lack) * share)
            for at in self.rng.sample(places, len(places)):
                step = min(abs(lack), most if share == 1 else self.rng.randint(0, most))
                while step:
                    values[tensor][at] += (move := step if lack > 0 else -step)
                    if all(self.holds(c, {p: values[t][i] for p, t, i in parts}) for c, parts in ties[at]):
                        lack -= move
                        step = min(step, abs(lack)) * (share == 1)
                    else:
                        values[tensor][at] -= move
                        step //= 2

    def with_sums(self, values: Elements) -> Elements:
        """Moves one sum of each broken clause to a number for which it holds."""
        for clause in self.on_sums:
            rows, part = self.rows(clause, values), self.rng.choice(clause["sums"])
            if all(self.holds(clause, row) for row in rows):
                continue
            known = {*self.known, *(value for value in rows[0].values() if type(value) is int)}
            totals = [
                *known,
                *(f(a, b) for a in known for b in known for f in (operator.add, operator.sub, operator.mul)),
            ]
            total = next((n for n in totals if self.holds(clause, rows[0] | {part: n})), rows[0][part])
            tensor, subscripts = clause["parts"][part]
            self.spread(
                total - rows[0][part], tensor, self.places(tensor, subscripts).flatten().tolist(), values
            )
        if not all(self.holds(clause, row) for clause in self.on_sums for row in self.rows(clause, values)):
            raise _refusal(self.on_sums)
        return values


def draw_elements(drawer: Drawer) -> Elements:
    scope = drawer.scope
    clauses = [
        c
        for c in drawer.entry["clauses"]
        if c["elements"] and all(scope[name] is not None for name in c["elements"])
    ]
    groups: list[set[str]] = []
    for clause in clauses:
        linked = [group for group in groups if group & {*clause["elements"]}]
        groups = [group for group in groups if group not in linked] + [set(clause["elements"]).union(*linked)]
    elements: Elements = {}
    for group in map(sorted, groups):
        search = _Search(drawer, group, [clause for clause in clauses if clause["elements"][0] in group])
        is_hard = any(map(_has_subscripts, search.clauses))
        has_floats = any(tensor.is_floating_point() for tensor in search.given.values())
        is_made = all(name in drawer.entry.get("draw", ()) for name in group)
        if not ((is_hard or has_floats or search.on_sums) and is_made):
            is_uneven = len({tensor.numel() for tensor in search.given.values()}) > 1 and search.on_sums
            elements |= search.with_sums(search.by_repairs() if is_hard or is_uneven else search.by_rows())
        scope.update(search.given)
    return elements

"""Sizes as polynomials, and the conditions on them that a trace relied on."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

_Terms = dict[tuple[int, ...], int]  # from the numbers of the atoms that are multiplied, to a coefficient


class Polynomial:
    """Never a constant: that is an int. `==` compares forms, not values."""

    __slots__ = ("terms",)

    def __init__(self, terms: _Terms) -> None:
        self.terms = tuple(sorted(terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for atoms, factor in terms_of(other):
            terms[atoms] = terms.get(atoms, 0) + factor
        return _size(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        terms: _Terms = {}
        for left, a in self.terms:
            for right, b in terms_of(other):
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other


Size: TypeAlias = "int | Polynomial"
Dims: TypeAlias = "tuple[Size, ...]"


def terms_of(size: Size) -> tuple[tuple[tuple[int, ...], int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _size(terms: _Terms) -> Size:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(a: Size, b: Size) -> Size | None:
    if a == b != 0:
        return 1
    ((divisors, scale), *more), terms = terms_of(b), {}
    for atoms, factor in terms_of(a):
        rest = list(atoms)
        for atom in divisors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if more or not scale or factor % scale:
            return None
        terms[tuple(rest)] = factor // scale
    return _size(terms)


class Atom(NamedTuple):
    """A symbol, which a run binds, or a function of two sizes. None is ever negative."""

    example: int
    stage: int  # a symbol of a later stage is bound later
    function: str | None = None
    operands: Dims = ()


FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


class Sizes:
    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.conditions: dict[tuple[Size, str], None] = {}  # each holds against 0
        self.known: dict[int, Size] = {}  # symbols that a condition made equal to earlier ones
        self.is_fixed = False  # whether traced code gets plain integers
        self.given_out: list[Any] = []  # weak references to the TracedInts of these sizes
        self._functions: dict[tuple[str, Size, Size], Size] = {}
        self._simplified: dict[Polynomial, Size] = {}

    def _new(self, atom: Atom) -> Size:
        self.atoms.append(atom)
        return Polynomial({(len(self.atoms) - 1,): 1})

    def symbol(self, example: int, stage: int) -> Size:
        return self._new(Atom(example, stage))

    def example(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        total = 0
        for atoms, factor in size.terms:
            for atom in atoms:
                factor *= self.atoms[atom].example
            total += factor
        return total

    def value(self, size: Size, symbols: Sequence[int]) -> int:
        def of_atom(number: int) -> int:
            _, _, function, operands = self.atoms[number]
            return (
                FUNCTIONS[function](*(self.value(x, symbols) for x in operands))
                if function
                else symbols[number]
            )

        return sum(factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms_of(size))

    def stage(self, size: Size) -> int:
        return max((self.atoms[atom].stage for atoms, _ in terms_of(size) for atom in atoms), default=0)

    def simplify(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        found = self._simplified.get(size)
        if found is None:
            found = 0
            for atoms, factor in size.terms:
                found = found + factor * product(map(self._simplify_atom, atoms))
            self._simplified[size] = found
        return found

    def _simplify_atom(self, number: int) -> Size:
        atom = self.atoms[number]
        if number in self.known:
            return self.simplify(self.known[number])
        operands = self.dims(atom.operands)
        if atom.function and operands != atom.operands:
            return self.apply(atom.function, *operands)
        return Polynomial({(number,): 1})

    def dims(self, sizes: Iterable[Size]) -> Dims:
        return tuple(map(self.simplify, sizes))

    def apply(self, function: str, a: Size, b: Size) -> Size:
        a, b = self.simplify(a), self.simplify(b)
        if isinstance(a, int) and isinstance(b, int):
            return FUNCTIONS[function](a, b)
        if function == "floordiv" and (quotient := exact_quotient(a, b)) is not None:
            return quotient
        if function != "floordiv" and isinstance(a - b, int):
            return a if (self.example(a) <= self.example(b)) == (function == "min") else b
        if not (self.at_least(a, 0) and self.at_least(b, int(function == "floordiv"))):
            return FUNCTIONS[function](self.fix(a), self.fix(b))
        if function == "floordiv" and a == b * (times := self.example(a) // self.example(b)):
            return times
        return self.function(function, a, b)

    def function(self, function: str, a: Size, b: Size) -> Size:
        """Of sizes that are known not to be negative."""
        if (function, a, b) not in self._functions:
            example = FUNCTIONS[function](self.example(a), self.example(b))
            stage = max(self.stage(a), self.stage(b))
            self._functions[function, a, b] = self._new(Atom(example, stage, function, (a, b)))
        return self._functions[function, a, b]

    # Each of these answers for the example, and makes the answer a condition.

    def at_least(self, a: Size, b: Size) -> bool:
        difference = self.simplify(a - b)
        holds = self.example(difference) >= 0
        difference = difference if holds else -difference - 1
        if any(factor < 0 for _, factor in terms_of(difference)):
            self.conditions[difference, ">="] = None
        return holds

    def equal(self, a: Size, b: Size) -> bool:
        difference = 0 if a == b else self.simplify(a - b)
        holds = self.example(difference) == 0
        if isinstance(difference, Polynomial):
            self.conditions[difference, "==" if holds else "!="] = None
            if holds:
                self._solve(difference)
        return holds

    def fix(self, size: Size) -> int:
        self.equal(size, self.example(size))
        return self.example(size)

    def _solve(self, zero: Polynomial) -> None:
        """For the symbol that is bound last, if it stands alone and the rest cannot be negative."""
        numbers = [atom for atoms, _ in zero.terms for atom in atoms]
        last = max(numbers, key=lambda atom: (self.atoms[atom].stage, atom))
        factor = dict(zero.terms).get((last,))
        if factor and numbers.count(last) == 1 and not self.atoms[last].function:
            value = exact_quotient(Polynomial({(last,): factor}) - zero, factor)
            if value is not None:
                self.known[last] = value
                self._simplified.clear()

    def text(self, size: Size, symbol: Callable[[int], str] = "s[{}]".format) -> str:
        """As Python, by default over a list `s` of the symbols' values."""

        def name(number: int) -> str:
            _, _, function, operands = self.atoms[number]
            return (
                f"{function}({', '.join(self.text(x, symbol) for x in operands)})"
                if function
                else symbol(number)
            )

        parts = [
            ([str(factor)] if factor != 1 or not atoms else []) + [*map(name, atoms)]
            for atoms, factor in terms_of(size)
        ]
        return " + ".join(map("*".join, parts))

    def evaluator(self, sizes: Sequence[Size]) -> Callable[[list[int]], Any]:
        return _function(f"({''.join(self.text(size) + ', ' for size in sizes)})")

    def checker(self, conditions: Iterable[tuple[Size, str]]) -> Callable[[list[int]], Any]:
        return _function(
            " and ".join(f"{self.text(size)} {relation} 0" for size, relation in conditions) or "True"
        )


def _function(expression: str) -> Callable[[list[int]], Any]:
    return eval(f"lambda s: {expression}", dict(FUNCTIONS))


def holds(value: Any, relation: str) -> bool:
    return bool(value >= 0 if relation == ">=" else (value == 0) == (relation == "=="))


def number_of(symbol: Size) -> int:
    return terms_of(symbol)[0][0][0]

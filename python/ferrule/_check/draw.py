"""Finds arguments that satisfy a contract.

Names take random values, the contract's own C judges them, and a name in the failed clause is drawn again.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferrule._check.elements import draw_elements
from ferrule._runtime.abi import Refusal
from ferrule._runtime.operators import Param
from ferrule._torch import symbolic
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.signature import tensors

SMALL = (1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 64, 67)
ROUND = (1, 2, 4, 8, 8, 16, 16, 32, 64, 128)
LONG = (129, 257, 1031, 4099, 20011)
LARGE = (8, 32, 64, 128, 256, 512, 1024)
_ANY_DTYPE = ("float32", "int64", "bfloat16", "int8", "float64", "bool", "float16", "int32", "uint8")
_TRIES, _RESTART_EVERY = 4000, 80

_compiled = functools.cache(lambda code: compile(code, "<contract>", "eval"))


class Undrawable(Exception):
    """No arguments were found; the message is the contract's last objection."""


class _Circular(Exception):
    pass


@dataclass
class Drawn:
    values: list[Any]  # tensors are on the meta device
    elements: dict[str, list[Any]]  # for the tensors that a clause reads, their elements
    names: dict[str, Any]
    drawer: Drawer

    def summary(self) -> str:
        return ", ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in self.names.items())

    def resized(self, name: str, factor: int) -> list[Any]:
        """The same arguments, with a pinned size multiplied."""
        drawer = copy.copy(self.drawer)
        size = drawer.pinned[name]
        drawer.pinned = drawer.pinned | {
            name: [size[0] * factor] if isinstance(size, list) else size * factor
        }
        return drawer.shapes()


class _Names(dict[str, Any]):
    """The scope in which a contract's expressions run. A name gets its value when first asked for."""

    def __init__(self, drawer: Drawer) -> None:
        super().__init__(_fr=symbolic, torch=torch)
        self.drawer = drawer
        self.pending: set[str] = set()

    def __missing__(self, name: str) -> Any:
        if name in self.pending:
            raise _Circular(name)
        self.pending.add(name)
        try:
            self[name] = self.drawer.value_of(name)
        finally:
            self.pending.remove(name)
        return self[name]


class Drawer:
    def __init__(
        self,
        entry: dict[str, Any],
        definition: Definition,
        rng: random.Random,
        sizes: Sequence[int],
        most_elements: int,
    ) -> None:
        self.entry, self.definition, self.rng, self.sizes, self.most_elements = (
            entry,
            definition,
            rng,
            sizes,
            most_elements,
        )
        self.arguments = {
            a["name"]: (a, p) for a, p in zip(entry["arguments"], definition.signature.arguments, strict=True)
        }
        text = " ".join(clause["text"] for clause in entry["clauses"])
        self.literals = [int(digits) for digits in re.findall(r"(?<![\w.-])\d{1,3}(?![\w.])", text)]
        self.wants_long = False  # one size, to reach past any blocking and onto several threads
        self.favoured: list[int] = []  # bounds that elements should often be drawn against
        self.met_contract = False  # in some draw, which may have been too large
        self.item = ""  # of the list being drawn, for the names that each item has its own of
        self.pinned: dict[str, Any] = {}
        self.picks: dict[str, Any] = {}
        self.scope = _Names(self)

    def evaluate(self, code: str, **more: Any) -> Any:
        self.scope.update(more)
        return eval(_compiled(code), self.scope)

    def pick(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self.picks:
            self.picks[key] = make()
        return self.picks[key]

    def size(self, name: str = "") -> int:
        low, high = self.entry["ranges"].get(name, (0, math.inf))
        known = [value for value in self.picks.values() if type(value) is int]
        longer = [n for n in LONG if low <= n <= high]
        if self.wants_long and longer and self.rng.random() < 0.5 and max(known, default=0) < LONG[0]:
            return self.rng.choice(longer)
        related = (
            [a + b for a in known for b in known]
            + [a - b for a in known for b in known]
            + known
            + self.literals
        )
        related = [n for n in related if min(self.sizes) <= n <= 4 * max(self.sizes)]
        pool = [
            n for n in (related if related and self.rng.random() < 0.2 else self.sizes) if low <= n <= high
        ]
        return self.rng.choice(pool) if pool else self.rng.randint(math.ceil(low), int(min(high, low + 64)))

    def shape(self, name: str = "") -> tuple[int, ...]:
        return tuple(self.size(name) for _ in range(self.rng.choice((0, 1, 1, 2, 2, 3))))

    def list_length(self) -> int:
        """Mostly that of the other lists, since contracts often pair them off."""
        usual = self.pick("list length", lambda: self.rng.randint(1, 3))
        return usual if self.rng.random() < 0.8 else self.rng.randint(1, 3)

    def scalar(self, name: str, code: str, length: int) -> Any:
        rng, span = self.rng, self.entry["ranges"].get(name)
        if code[0] == "?":
            return self.scalar(name, code[1:], length) if rng.random() < 0.7 else None
        if code[0] == "[":
            return tuple(
                self.scalar(name, code[1:], -1) for _ in range(length if length >= 0 else rng.randint(0, 3))
            )
        if code == "i" and name in self.arguments:
            return (
                rng.randint(math.ceil(span[0]), int(span[1]))
                if span
                else rng.choice((0, 0, 1, 2, -1, self.size(), self.size(), self.size()))
            )
        if code == "S" and not span and rng.random() < 0.3:
            return rng.choice((0, 1, 2, -1))
        if code in ("f", "S"):
            return rng.uniform(*span) if span else rng.choice((1.0, 0.5, 0.25, 2.0, 0.125, -0.5, 0.0))
        if code == "b" and span:
            return bool(rng.randint(math.ceil(span[0]), int(span[1])))
        choices = self.entry["names"][name]["choices"]
        if code == "d":
            return rng.choice(choices or _ANY_DTYPE)
        fixed = {
            "b": (False, True),
            "s": span or choices or ["text"],
            "D": [torch.device("cpu")],
            "e": [None],
            "G": [None],
        }
        return self.size(name) if code == "i" else rng.choice(fixed[code])

    def sizes_of(self, key: str, form: dict[str, Any]) -> list[int]:
        sizes: list[int] = []
        for i, dim in enumerate(form["dims"]):
            if dim["axis"]:
                after = len(self.dim(key, i + 1, form["dims"][i + 1]))
                self.scope[dim["axis"]] = (
                    -1 - after
                    if self.pick(f"{key}:negative", lambda: self.rng.random() < 0.5)
                    else len(sizes)
                )
            sizes += self.dim(key, i, dim)
        return sizes

    def dim(self, key: str, i: int, dim: dict[str, Any]) -> list[int]:
        value: Any = symbolic.maybe(lambda: self.evaluate(dim["size"])) if dim["size"] else None
        if value is None:
            value = self.pick(f"{key}:{i}", self.shape if dim["run"] else self.size)
        if dim["or_one"] and self.pick(f"{key}:{i}:one", lambda: self.rng.random() < 0.4):
            value = 1
        return list(value) if dim["run"] else [value]

    def tensor(self, key: str, argument: dict[str, Any]) -> torch.Tensor:
        if not argument["forms"]:
            return torch.empty(self.pick("any shape", lambda: (self.size(), self.size())), device="meta")
        form = argument["forms"][self.pick(f"{key}:form", lambda: self.rng.randrange(len(argument["forms"])))]
        dtype = (
            self.evaluate(form["dtype"])
            if form["dtype"]
            else getattr(torch, self.pick(f"{key}:dtype", lambda: self.rng.choice(_ANY_DTYPE)))
        )
        sizes = self.sizes_of(key, form)
        if argument["target"] and not any(dim["size"] for dim in form["dims"]):
            try:
                whole = self.sizes_of(f"{key}:target", argument["target"])
            except _Circular:
                whole = self.pick("broadcast shape", self.shape)
            ones = self.pick(f"{key}:ones", lambda: self.rng.choice((0, 0, self.rng.getrandbits(8))))
            sizes = [1 if ones >> d & 1 else n for d, n in enumerate(whole)][ones >> 7 :]
        return torch.empty(sizes, dtype=dtype, device="meta")

    def argument(self, name: str, argument: dict[str, Any], param: Param) -> Any:
        code = param.code.removeprefix("?")
        if code != param.code and not self.pinned.get(
            name, self.pick(f"{name}:given", lambda: self.rng.random() < 0.5)
        ):
            return None
        if code == "T":
            return self.tensor(name, argument)
        lists = (
            [n for n, (a, _) in self.arguments.items() if a.get("each")] if argument.get("each") else [name]
        )
        counts = [self.pinned[n] for n in lists if n in self.pinned]
        items: list[torch.Tensor | None] = []
        for i in range(counts[0] if counts else self.pick(f"{lists[0]}:count", self.list_length)):
            self.item = f":{i}"
            for own in (n for n, facts in self.entry["names"].items() if facts.get("each")):
                self.scope.pop(own, None)
            is_absent = code == "[?T" and self.pick(f"{name}:{i}:absent", lambda: self.rng.random() < 0.25)
            items.append(None if is_absent else self.tensor(f"{name}:{i}", argument))
        return items

    def value_of(self, name: str) -> Any:
        argument, param = self.arguments.get(name, ({"length": -1}, None))
        if param and param.holds_tensors:
            return self.argument(name, argument, param)
        described = self.entry["names"][name]
        if described["value"]:
            return symbolic.maybe(lambda: self.evaluate(described["value"]))
        code = param.code if param else described["type"]
        if name in self.pinned:
            value = self.pinned[name]
        else:
            value = self.pick(
                name + self.item * described.get("each", 0),
                lambda: (
                    self.shape(name)
                    if code == "[i" and not param
                    else self.scalar(name, code, argument["length"])
                ),
            )
        if code.endswith("d") and isinstance(value, str):
            return (
                self.scope[value]
                if value in self.entry["names"] or value in self.arguments
                else getattr(torch, value)
            )
        return tuple(value) if isinstance(value, list) else value

    def shapes(self) -> list[Any]:
        self.scope = _Names(self)
        # Tensors first, since a pattern with an axis decides that argument.
        for name, (_, param) in self.arguments.items():
            if param.holds_tensors:
                self.scope[name]
        values = [self.scope[name] for name in self.arguments]
        check_shapes(self.definition.native, self.definition.signature.arguments, values)
        return values

    def attempt(self) -> Drawn:
        values = self.shapes()
        results: Any = ()
        with contextlib.suppress(RuntimeError):  # sizes that depend on data
            results = (
                self.definition.describe(torch.device("meta"), *values) if self.definition.describe else ()
            )
        self.met_contract = True
        if sum(tensor.numel() for tensor in tensors([values, results])) > self.most_elements:
            raise RuntimeError("every draw is too large")
        shown = {
            name: value
            for name, value in self.scope.items()
            if name in self.entry["names"] and not tensors([value])
        }
        return Drawn(values, draw_elements(self), shown, self)

    def blamed(self, error: Exception) -> list[str]:
        """The picks that the failure depends on."""
        if isinstance(error, Refusal) and error.tensor:
            described = (*self.entry["arguments"], *self.entry["results"])
            text = " ".join(
                [error.tensor, *(d["pattern"] or "" for d in described if d["name"] == error.tensor)]
            )
        else:
            text = error.clause or "" if isinstance(error, Refusal) else ""
        words = set(re.findall(r"\w+", text.replace("...", "ellipsis")))
        for _ in range(3):
            texts = [self.entry["names"][word]["text"] or "" for word in words if word in self.entry["names"]]
            words |= set(re.findall(r"\w+", " ".join(texts)))
        return [
            key for key in self.picks if words & {(name := key.partition(":")[0]), name.removeprefix("each_")}
        ]

    def solve_equation(self, clause: str) -> bool:
        """If the clause has a `name == arithmetic`, gives the name that value."""
        for part in re.split(r" and | or ", clause):
            sides = part.split(" == ")
            for name, other in (sides, sides[::-1]) if len(sides) == 2 else ():
                if type(self.picks.get(name)) is int and re.fullmatch(r"[\w\s+*/%-]+", other):
                    with contextlib.suppress(Exception):
                        if self.picks[name] != (value := int(self.evaluate(other))):
                            self.picks[name] = value
                            return True
        return False

    def draw(self, pinned: dict[str, Any], preferred: dict[str, Any], tries: int = _TRIES) -> Drawn:
        """`preferred` values are pinned too, unless nothing can be found with them."""
        objection = ""
        for attempt in range(tries):
            self.pinned = (preferred if attempt < tries // 8 else {}) | pinned
            if attempt % _RESTART_EVERY == 0:
                self.picks.clear()
            try:
                return self.attempt()
            except (RuntimeError, ArithmeticError, IndexError, ValueError, TypeError, _Circular) as error:
                objection, suspects = str(error), self.blamed(error)
                clause = error.clause if isinstance(error, Refusal) else None
            if self.rng.random() < 0.5 and self.solve_equation(clause or ""):
                continue
            if not suspects or self.rng.random() < 0.1:
                suspects = list(self.picks)
            if suspects:
                del self.picks[self.rng.choice(suspects)]
        raise Undrawable(objection)

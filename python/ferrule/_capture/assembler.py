"""Adds lowered steps to an image, as one of its programs."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ferrule._capture.image import RELATIONS, ROLES, TERMS, Image
from ferrule._capture.layout import Buffer, Layout
from ferrule._capture.lowering import Lowering, Step
from ferrule._capture.nodes import Node, Unfit
from ferrule._capture.sizes import Size, Sizes, terms_of
from ferrule._torch.encoding import dtype_number

_OWN_TABLES = "terms", "lists", "views", "buffers", "steps", "values", "conditions", "checks"
_RELATIONS = {">=": "at_least", "==": "equal", "!=": "unequal"}

# A buffer's role, and its name or the number of its state or weight.
Source = tuple[str, int | str]


class Assembler:
    def __init__(
        self,
        image: Image,
        sizes: Sizes,
        number_of: Callable[[int], int],
        rewrite: Callable[[Size], Size] = lambda size: size,
    ) -> None:
        """`number_of` gives a symbol's place among the numbers of a run. Each size is first rewritten."""
        self.image, self.sizes, self.number_of, self.rewrite = image, sizes, number_of, rewrite
        self._starts = {table: image.count(table) for table in _OWN_TABLES}
        self._terms: dict[tuple[str, int, int], int] = {}
        self._of_size: dict[Size, int] = {}
        self._of_list: dict[tuple[Size, ...], int] = {}
        self._views: dict[Layout, int] = {}
        self._buffers: dict[Buffer, int] = {}

    def _add(self, table: str, /, **fields: int | str) -> int:
        return self.image.add(table, **fields) - self._starts[table]

    def _term(self, kind: str, a: int, b: int = 0) -> int:
        if not -(2**63) <= a < 2**63:
            raise Unfit("it computes a size of more than 64 bits")
        if (kind, a, b) not in self._terms:
            self._terms[kind, a, b] = self._add("terms", kind=TERMS[kind], a=a, b=b)
        return self._terms[kind, a, b]

    def _atom(self, number: int) -> int:
        atom = self.sizes.atoms[number]
        if atom.function:
            return self._term(atom.function.replace("floordiv", "floor_div"), *map(self.term, atom.operands))
        return self._term("given", self.number_of(number))

    def term(self, size: Size) -> int:
        if size not in self._of_size:
            parts: list[int] = []
            for atoms, factor in terms_of(self.rewrite(size)):
                factors = [*map(self._atom, atoms)]
                part = factors.pop() if factors and factor == 1 else self._term("number", factor)
                for other in factors:
                    part = self._term("mul", part, other)
                parts.append(self._term("add", parts[-1], part) if parts else part)
            self._of_size[size] = parts[-1]
        return self._of_size[size]

    def _list(self, sizes: tuple[Size, ...]) -> int:
        if sizes not in self._of_list:
            terms = [*map(self.term, sizes)]
            self._of_list[sizes] = self.image.count("lists") - self._starts["lists"]
            self.image.words["lists"].extend(terms)
        return self._of_list[sizes]

    def _view(self, x: Layout) -> int:
        if x not in self._views:
            self._views[x] = self._add(
                "views",
                buffer=self._buffers[x.buffer],
                dtype=dtype_number(x.dtype),
                rank=len(x.dims),
                geometry=self._list((x.offset, *x.dims, *x.strides)),
            )
        return self._views[x]

    def _words(self, code: str, value: Any) -> list[int]:
        if code[0] == "?":
            return [0] if value is None else [1, *self._words(code[1:], value)]
        if code == "[i":
            return [self._list((len(value), *value))]
        if code[0] == "[":
            return [len(value), *(word for item in value for word in self._words(code[1:], item))]
        if code == "f":
            return [*struct.unpack("q", struct.pack("d", value))]
        forms: Any = {"T": self._view, "i": self.term, "s": self.image.text, "d": dtype_number, "b": int}
        return [forms[code](value)]

    def _step(self, step: Step) -> None:
        signature = step.op.definition.signature
        types = [p.code + "!" * p.written for p in signature.arguments]
        types += ["->", *(p.code for p in signature.results)]
        self._add("steps", op=self.image.shared("operators", name=step.op.name, types=" ".join(types)))
        for param, value in zip(signature.arguments, step.arguments, strict=True):
            self.image.words["values"].extend(self._words(param.code, value))
        self.image.words["values"].extend(map(self._view, step.results))

    def add_conditions(self, conditions: Iterable[tuple[Size, str, str]]) -> None:
        """Each is a size, its relation to 0, and its text."""
        for size, relation, text in conditions:
            self._add("conditions", term=self.term(size), relation=RELATIONS[_RELATIONS[relation]], text=text)

    def add_steps(self, lowering: Lowering, inputs: Mapping[Node, Source], names: Iterable[str]) -> None:
        """`inputs` are in the order of their roles, and `names` are the results'."""
        sources: dict[Buffer, Source] = {
            lowering.layout(node).buffer: source for node, source in inputs.items()
        }
        sources |= {x.buffer: ("result", name) for x, name in zip(lowering.results, names, strict=True)}
        sources |= dict.fromkeys(lowering.intermediates(), ("intermediate", ""))
        for buffer, (role, source) in sources.items():
            self._buffers[buffer] = self._add("buffers", role=ROLES[role], source=source)
            self._view(buffer.whole)
        for step in lowering.steps:
            self._step(step)
        for index, x, value, text in lowering.checks:
            self._add("checks", step=index, view=self._view(x), term=self.term(value), text=text)

    def finish(self, numbers: int, function: str = "", form: str = "", appended: Size = 0) -> None:
        fields = {"function": function, "form": form, "numbers": numbers, "appended": self.term(appended)}
        counts = {table: self.image.count(table) - start for table, start in self._starts.items()}
        self.image.add("programs", **fields | counts)  # type: ignore[arg-type]

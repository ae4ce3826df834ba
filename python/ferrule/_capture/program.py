"""Steps, as the runtime's fr_program."""

from __future__ import annotations

import array
import ctypes as c
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ferrule._capture.layout import Buffer, Layout
from ferrule._capture.lowering import Lowering, Step
from ferrule._capture.sizes import Polynomial, Size, Sizes, product, terms_of
from ferrule._runtime import abi
from ferrule._torch import bridge
from ferrule._torch.encoding import Encoder, dtype_number

_TERMS = {
    name: number for number, name in enumerate(["number", "given", "add", "mul", "floordiv", "min", "max"])
}
_TWO_WORDS = struct.Struct(f"qq{c.sizeof(abi.Value) - 16}x")
_ABSENT = bytes(abi.Value(absent=True))


def _layouts(step: Step) -> Iterator[Layout]:
    for value in (*step.arguments, *step.results):
        for item in value if type(value) in (list, tuple) else (value,):
            if type(item) is Layout:
                yield item


def _release(handles: Sequence[int]) -> None:
    for handle in handles:
        bridge.lib.fr_torch_release(handle)


class _Assembler:
    def __init__(self, sizes: Sizes, buffers: Sequence[Buffer]) -> None:
        self.sizes, self.buffers = sizes, {buffer: index for index, buffer in enumerate(buffers)}
        self.terms: dict[tuple[int, int, int], int] = {}
        self.symbols: list[int] = []
        self.lists: list[int] = []
        self.views: list[int] = []
        self.encoder = Encoder("a program")
        self._of_size: dict[Size, int] = {}
        self._of_list: dict[tuple[Size, ...], int] = {}
        self._literals: dict[Any, bytes] = {}
        for buffer in buffers:
            self.view(buffer.whole)

    def _term(self, kind: str, a: int, b: int = 0) -> int:
        return self.terms.setdefault((_TERMS[kind], a, b), len(self.terms))

    def _atom(self, number: int) -> int:
        atom = self.sizes.atoms[number]
        if atom.function:
            return self._term(atom.function, *map(self.term, atom.operands))
        if number not in self.symbols:
            self.symbols.append(number)
        return self._term("given", self.symbols.index(number))

    def term(self, size: Size) -> int:
        if size not in self._of_size:
            total = None
            for atoms, factor in terms_of(size):
                part = self._term("number", factor)
                for atom in atoms:
                    part = self._term("mul", part, self._atom(atom))
                total = part if total is None else self._term("add", total, part)
            assert total is not None
            self._of_size[size] = total
        return self._of_size[size]

    def place(self, sizes: tuple[Size, ...]) -> int:
        place = self._of_list.setdefault(sizes, len(self.lists))
        if place == len(self.lists):
            self.lists += map(self.term, sizes)
        return place

    def view(self, x: Layout | None) -> int:
        if x is None:
            return -1
        self.views += (
            self.buffers[x.buffer],
            dtype_number(x.dtype),
            len(x.dims),
            self.place((x.offset, *x.dims, *x.strides)),
        )
        return len(self.views) // 4 - 1

    def keep(self, data: Any) -> int:
        """The address of a lasting copy of bytes or integers."""
        self.encoder.alive.append(array.array("q", data or [0]))
        return self.encoder.alive[-1].buffer_info()[0]

    def argument(self, code: str, value: Any) -> bytes:
        code = code.removeprefix("?")
        if value is None:
            return _ABSENT
        if code in ("T", "i"):
            return _TWO_WORDS.pack(self.view(value) if code == "T" else self.term(value), 0)
        if code == "[i":
            return _TWO_WORDS.pack(0, self.place((len(value), *value)))
        if "T" in code:
            return _TWO_WORDS.pack(self.keep([*map(self.view, value)]), len(value))
        key = code, repr(value)
        if key not in self._literals:
            self._literals[key] = bytes(self.encoder.value(code, value))
        return self._literals[key]

    def step(self, step: Step) -> list[int]:
        definition = step.op.definition
        self.encoder.alive.append(definition)
        arguments = b"".join(
            self.argument(p.code, v)
            for p, v in zip(definition.signature.arguments, step.arguments, strict=True)
        )
        return [
            c.addressof(definition.native),
            self.keep(arguments),
            self.keep([*map(self.view, step.results)]),
        ]


class Program:
    def __init__(self, lowering: Lowering) -> None:
        self.steps, self.sizes = lowering.steps, lowering.sizes
        self.weights: list[Tensor] = [node.detail for node in lowering.weights]
        intermediates: list[Buffer] = []
        for index, step in enumerate(self.steps):
            for buffer in (x.buffer for x in _layouts(step)):
                if buffer.first < 0:
                    buffer.first = index
                    intermediates += [buffer] * (buffer.role == "intermediate")
                buffer.last = index
        inputs = [lowering.layouts[node].buffer for node in (*lowering.inputs, *lowering.weights)]
        self.buffers = [*inputs, *(x.buffer for x in lowering.results), *intermediates]
        a = self._assembler = _Assembler(self.sizes, self.buffers)
        steps = [word for step in self.steps for word in a.step(step)]
        handles = [bridge.lend(weight) for weight in self.weights]
        weakref.finalize(self, _release, handles).atexit = False
        counts = (
            len(a.terms),
            len(a.lists),
            len(self.steps),
            len(a.symbols),
            len(inputs),
            len(lowering.results),
            len(intermediates),
        )
        lifetimes = [step for buffer in intermediates for step in (buffer.first, buffer.last)]
        tables = [[word for term in a.terms for word in term], a.lists, a.views, steps, lifetimes]
        self._address = a.keep([*counts, *map(a.keep, tables), len(handles), a.keep(handles)])
        self._result_count = len(lowering.results)

    def __call__(self, inputs: list[Tensor], symbols: list[int]) -> list[Tensor] | None:
        """None if a weight or an input no longer has the sizes, dtype and strides that it had."""
        try:
            results = bridge.run_program(self._address, inputs, [symbols[n] for n in self._assembler.symbols])
        except RuntimeError:
            bridge.raise_cause()
            raise
        return results if len(results) == self._result_count else None

    def __str__(self) -> str:
        names = {
            buffer: f"{buffer.role[0] if buffer.role != 'intermediate' else 'v'}{i}"
            for i, buffer in enumerate(self.buffers)
        }

        def shown(value: Any) -> str:
            if type(value) is Layout:
                whole = value.buffer.whole
                return names[value.buffer] + "[...]" * (
                    value.offset != 0 or len({product(value.dims), product(whole.dims)}) > 1
                )
            if type(value) in (list, tuple):
                return f"[{', '.join(map(shown, value))}]"
            return self.sizes.text(value) if type(value) is Polynomial else repr(value)

        lines = []
        for op, arguments, results in self.steps:
            params = op.definition.signature.arguments
            given = [
                shown(value) if index == 0 or type(value) is Layout else f"{param.name}={shown(value)}"
                for index, (param, value) in enumerate(zip(params, arguments, strict=True))
                if value is not None and value not in ([], "x0", 0)
            ]
            targets = ", ".join("_" if x is None else shown(x) for x in results)
            lines.append(
                f"{targets}{' = ' * bool(results)}{op.name.removeprefix('ferrule::')}({', '.join(given)})"
            )
        return "\n".join(lines)

"""A program's steps, as text for people."""

from __future__ import annotations

from typing import Any

from ferrule._capture.layout import Layout
from ferrule._capture.lowering import Lowering
from ferrule._capture.sizes import Polynomial, product


def listing(lowering: Lowering) -> str:
    buffers = [lowering.layouts[node].buffer for node in (*lowering.inputs, *lowering.weights)]
    buffers += [*(x.buffer for x in lowering.results), *lowering.intermediates()]
    names = {b: f"{'v' if b.role == 'intermediate' else b.role[0]}{i}" for i, b in enumerate(buffers)}

    def shown(value: Any) -> str:
        if type(value) is Layout:
            is_part = value.offset != 0 or product(value.dims) != product(value.buffer.whole.dims)
            return names[value.buffer] + ("[...]" if is_part else "")
        if type(value) in (list, tuple):
            return f"[{', '.join(map(shown, value))}]"
        return lowering.sizes.text(value) if type(value) is Polynomial else repr(value)

    lines = []
    for op, arguments, results in lowering.steps:
        params = op.definition.signature.arguments
        given = [
            shown(value) if index == 0 or type(value) is Layout else f"{param.name}={shown(value)}"
            for index, (param, value) in enumerate(zip(params, arguments, strict=True))
            if value is not None and value not in ([], "x0", 0)
        ]
        call = f"{op.name.removeprefix('ferrule::')}({', '.join(given)})"
        lines.append(f"{', '.join(map(shown, results))} = {call}" if results else call)
    for index, x, value, _ in reversed(lowering.checks):
        lines.insert(index, f"check {shown(x)} == {value}")
    return "\n".join(lines)

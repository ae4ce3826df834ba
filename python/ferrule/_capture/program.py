"""An image of one program, loaded and with its weights, for PyTorch's host to run."""

from __future__ import annotations

import ctypes as c
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from ferrule._capture.assembler import Assembler, Source
from ferrule._capture.image import Image
from ferrule._capture.listing import listing
from ferrule._capture.lowering import Lowering
from ferrule._capture.nodes import Node, Unfit
from ferrule._capture.sizes import Size
from ferrule._runtime import abi
from ferrule._runtime.versions import ABI_VERSION
from ferrule._torch import bridge
from ferrule._torch.operator import Operator


class Parts(NamedTuple):
    image: bytes
    operators: list[Operator]
    inputs: list[Node]
    weights: list[Tensor]
    symbols: list[int]  # those whose values are its numbers
    step_count: int
    listing: Callable[[], str] | str


def assemble(lowering: Lowering, conditions: Iterable[tuple[Size, str]] = ()) -> Parts:
    """PyTorch holds the states and the weights, so the image gives them no places."""
    image, symbols = Image(), dict[int, int]()
    assembler = Assembler(image, lowering.sizes, lambda symbol: symbols.setdefault(symbol, len(symbols)))
    inputs: dict[Node, Source] = {x: ("argument", "") for x in lowering.inputs if x.kind != "state"}
    inputs |= {x: ("rows", image.add("states", axis=0)) for x in lowering.inputs if x.kind == "state"}
    anywhere = image.add("weights", name="", file="", offset=0, bytes=0, crc=0)
    assembler.add_steps(
        lowering, inputs | dict.fromkeys(lowering.weights, ("weight", anywhere)), [""] * len(lowering.results)
    )
    assembler.add_conditions((size, relation, "") for size, relation in conditions)
    assembler.finish(len(symbols))
    return Parts(
        bytes(image),
        [*{step.op: None for step in lowering.steps}],
        [*inputs],
        [node.detail for node in lowering.weights],
        [*symbols],
        len(lowering.steps),
        functools.partial(listing, lowering),
    )


class Program:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.weights, self.step_count = parts, parts.weights, parts.step_count
        self._definitions = [op.definition for op in parts.operators]
        ops = (c.POINTER(abi.Op) * len(parts.operators))(*(c.pointer(d.native) for d in self._definitions))
        library = abi.Library(ABI_VERSION, len(ops), b"", ops)
        with bridge.context() as ctx:
            image = abi.lib.fr_image_load(ctx, parts.image, len(parts.image), abi.library_list([library]))
            ctx.check(not image, Unfit)
        handles = (c.c_void_p * len(self.weights))(*map(bridge.lend, self.weights))
        self.address = bridge.lib.fr_torch_hold_program(image, handles, len(handles))
        if not self.address:
            raise MemoryError
        weakref.finalize(self, bridge.lib.fr_torch_drop_program, self.address).atexit = False

    def __call__(self, values: dict[Node, Tensor], symbols: list[int]) -> list[Tensor] | None:
        """None if it was not made for these sizes and values, or a weight's layout has changed."""
        inputs = [values[x] if x.kind == "state" else values[x].contiguous() for x in self.parts.inputs]
        try:
            results, applies = bridge.run_program(
                self.address, inputs, [symbols[n] for n in self.parts.symbols]
            )
        except RuntimeError:
            bridge.raise_cause()
            raise
        return results if applies else None

    def __str__(self) -> str:
        return self.parts.listing if isinstance(self.parts.listing, str) else self.parts.listing()

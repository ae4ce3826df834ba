"""One call of a function under the recorder, and the programs that are made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture.arguments import Arguments, Count, Template
from ferrule._capture.graph import Node, Unfit, map_leaves
from ferrule._capture.guard import Guard
from ferrule._capture.record import ARGUMENTS, Record
from ferrule._capture.recorder import Recorder
from ferrule._capture.replay import Replay
from ferrule._capture.traced_int import settle, traced


def _rounds_coarsely(node: Node) -> bool:
    """After a 16-bit value, an int8 cache or a weight with 8-bit inputs, a last bit's difference grows."""
    is_small = (node.kind, node.dtype) in (("state", torch.int8), ("weight", torch.uint8))
    return is_small or node.dtype in (torch.bfloat16, torch.float16)


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if got.is_complex():
        got, wanted = (torch.view_as_real(t.resolve_conj()) for t in (got, wanted))
    got, wanted = got.float(), wanted.float()
    # PyTorch lets a NaN that a mask hides spread.
    counted = wanted.isfinite() & (wanted.abs() < 1e18)
    return bool((got - wanted).where(counted, 0).norm() <= tolerance * wanted.where(counted, 0).norm() + 1e-6)


class Attempt:
    """Call `run`, `describe_result`, `check`, `record` and `verify`, in that order."""

    result: Any
    template: Template

    def __init__(
        self, guard: Guard, arguments: Arguments, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.guard, self.arguments, self.given = guard, arguments, (args, kwargs)
        self.trace, self.undo = Recorder(arguments.parts), arguments.undoer()
        self.inputs = [
            self.trace.add_input(t, "input", ARGUMENTS, range(t.ndim * (type(t) is nn.Parameter)))
            for t in arguments.tensors
        ]
        self.counts = [self.trace.sizes.symbol(count, ARGUMENTS) for count in arguments.counts]

    def run(self, function: Callable[..., Any]) -> None:
        sizes, symbols = self.trace.sizes, iter(self.counts)
        args, kwargs = (
            map_leaves(lambda v: traced(sizes, next(symbols)) if type(v) is Count else v, self.given)
            if self.counts
            else self.given
        )
        with self.trace.recording(), self.guard.observing():
            self.result = function(*args, **kwargs)

    def abandon(self) -> None:
        """Puts back what an unfinished run changed."""
        settle(self.trace.sizes)
        self.guard.restore()
        torch.set_rng_state(self.trace.random_state)

    def describe_result(self) -> None:
        try:
            template = self.template = Template(self.result, self.arguments)
            self.tables = [table.copy() for table in self.arguments.tables]
            if template.sizes:
                sizes = [*map(self.trace.sizes.example, template.sizes)]
                self.result = template.fill(template.tensors, sizes, self.arguments)
        finally:
            settle(self.trace.sizes)

    def check(self) -> None:
        """Raises Unfit unless replaying the trace would do all that the call did."""
        before, after = self.arguments, Arguments(*self.given)
        if self.guard.obstacle:
            raise Unfit(self.guard.obstacle)
        self.trace.finish(self.template.tensors)
        self.guard.checked = None
        if not self.guard.holds():
            raise Unfit(f"it changes {self.guard.difference()}")
        if any(tensor.requires_grad for tensor in self.template.tensors):
            raise Unfit("it needs gradients")
        if list(map(id, after.tensors)) != list(map(id, before.tensors)) or after.form != before.form:
            raise Unfit("it changes an argument")

    def record(self) -> Record:
        return self.trace.record(self.inputs, self.counts, self.tables, self.template)

    def verify(self, replay: Replay, wanted: Sequence[Tensor]) -> Any:
        """Gives what `replay` does. Raises Unfit if that is not the traced call's result."""
        tolerance = 0.2 if any(map(_rounds_coarsely, self.trace.graph.nodes)) else 0.01
        try:
            outcome = replay.run(self.arguments)
        except RuntimeError as error:
            raise Unfit(f"raised {error}") from None
        if not (outcome and all(_agree(*pair, tolerance) for pair in zip(outcome[0], wanted, strict=True))):
            raise Unfit("gave another result")
        return outcome

    def own_result(self) -> Any:
        """Ends the call with no program, so a cache now takes the length that the run gave it."""
        for access in self.trace.commits:
            part = self.arguments.parts[access.part]
            access.function(part, *map_leaves(self.trace.example, access.arguments))
        return self.result

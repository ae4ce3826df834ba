"""All that a finished trace says about its call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ferrule._capture.graph import Graph
from ferrule._capture.nodes import Node
from ferrule._capture.sizes import Dims, Size, Sizes
from ferrule._capture.template import Template
from ferrule._torch.operator import Operator

_Function = TypeVar("_Function", bound=Callable[..., Any])
STORABLE: dict[str, Any] = {}

# When a symbol is bound. Those of results that PyTorch makes come after, in the order of their nodes.
ARGUMENTS, STATE = 0, 1


def storable(function: _Function) -> _Function:
    """Marks a function of ours that a trace on disk may name."""
    STORABLE[f"{function.__module__}.{function.__qualname__}"] = function
    return function


class Access(NamedTuple):
    """A function of one part of a stateful argument, and of some sizes. `bound` stands for what it gives."""

    part: int
    function: Callable[..., Any]
    arguments: Sequence[Any]
    bound: Sequence[Any] = ()


class Base(NamedTuple):
    """A tensor that the call returns, or returns a view of. `slot` stands for it in those views."""

    slot: Node
    node: Node
    order: tuple[int, ...] | None  # of its dimensions, in memory of its own. None to take it as it is


class Record(NamedTuple):
    """What a run does before and after its steps."""

    sizes: Sizes
    inputs: list[Node]
    counts: list[Size]
    first_dims: dict[Node, Dims]  # of the inputs and states, before conditions tied their symbols to others
    operators: set[Operator]
    reads: list[Access]
    commits: list[Access]
    tables: list[dict[Any, Any]]  # of the arguments, as the call left them
    template: Template
    bases: list[Base]
    results: list[Node]  # slots and views
    result_sizes: list[Size]
    layouts: dict[int, Any]  # of the arguments whose layouts matter
    asked: list[tuple[Any, str, Any]]  # a weight, a field of it that the code read, and its value
    may_catch: bool  # whether the code may catch an error, which is then no fault of the program's

    @property
    def values(self) -> list[Node]:
        """Those that a run must compute."""
        return [base.node for base in self.bases]


class Trace(NamedTuple):
    record: Record
    graph: Graph
    guessed: dict[Node, Dims]  # the first sizes of the results that no rule knows
    views: list[Node]  # which PyTorch makes of the bases
    allocated: set[Node]  # those to which PyTorch's call gives new memory

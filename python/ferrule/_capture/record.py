"""All that a finished trace says about its call. It can be pickled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule._capture.arguments import Template
from ferrule._capture.graph import Graph, Node
from ferrule._capture.sizes import Dims, Size
from ferrule._torch.operator import Operator

# When a symbol is bound. Those of results that PyTorch makes come after, in the order of their nodes.
ARGUMENTS, STATE = 0, 1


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
    graph: Graph
    inputs: list[Node]
    counts: list[Size]
    first_dims: dict[Node, Dims]  # of the inputs, before conditions tied their symbols to others
    guessed: dict[Node, Dims]  # likewise, of the results whose sizes no rule knows
    folded: set[Node]  # the weights that the call made from constants
    operators: set[Operator]
    reads: list[Access]
    commits: list[Access]
    tables: list[dict[Any, Any]]  # of the arguments, as the call left them
    template: Template
    bases: list[Base]
    views: list[Node]  # which PyTorch makes of those
    results: list[Node]  # slots and views
    result_sizes: list[Size]
    layouts: dict[int, Any]  # of the arguments whose layouts matter
    asked: list[tuple[Any, str, Any]]  # a weight, a field of it that the code read, and its value
    allocated: set[Node]  # those to which PyTorch's call gives new memory
    may_catch: bool  # whether the code may catch an error, which is then no fault of the program's

    @property
    def values(self) -> list[Node]:
        """Those that a run must compute."""
        return [base.node for base in self.bases]

"""What a trace records: a node for each tensor, which knows how PyTorch makes it, and perhaps how C can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ferrule._capture.sizes import Dims, Polynomial

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REDUCTIONS = {"sum", "mean", "mean_square", "amax"}
ROW_FUNCTIONS = {*REDUCTIONS, "centre", "rotate_half", "rotate_pairs"}


class Unfit(Exception):
    """Why a call cannot be a program."""


class Abandon(BaseException):
    """The call cannot go on under the tracer, and must start again without it."""


class Unsupported(Exception):
    """A rule does not know this form of a call, which then stays in PyTorch."""


class OnlyDims(Unsupported):
    """The call stays in PyTorch, but its result's sizes are known."""

    def __init__(self, dims: Dims) -> None:
        self.dims = dims


class InParts(OnlyDims):
    """The result is complex, and these are its real and imaginary parts."""

    def __init__(self, *parts: Node) -> None:
        super().__init__(parts[0].dims)
        self.parts = parts


class Call(NamedTuple):
    """Nodes and sizes stand for the tensors and integers in its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Node:
    """The kinds, with what `operands` and `detail` hold:

    input, state  given to each run; a state may be written
    weight        a tensor that outlives the call, which is the detail
    torch         only PyTorch can make it
    check         its call must again give the detail, the text of a value that Python code has seen.
                  For C, that value is the operand, if it has one
    view          of one operand; the detail is a method of Layout and its arguments
    formula       a function, named by the detail, of nodes and numbers
    cat           the operands end to end, along the detail
    step          a call of a declared operator; the detail is it and its arguments.
                  As an effect, it writes states in place
    result        of a step, or for a tensor that the step wrote, its new value; the detail says which
    assign        writes the second operand into the first, a view of a state
    """

    __slots__ = (
        "call",
        "detail",
        "dims",
        "dtype",
        "forms",
        "is_effect",
        "is_late",
        "kind",
        "line",
        "operands",
    )

    def __init__(
        self, kind: str, dims: Dims, dtype: Any, operands: Sequence[Any] = (), detail: Any = None
    ) -> None:
        self.kind, self.dims, self.dtype, self.operands, self.detail = kind, dims, dtype, operands, detail
        self.call: Call | None = None  # None for a part of a call
        self.forms: Sequence[tuple[Dims, Any]] = ()  # the sizes and dtype of each of a step's results
        self.line = ""  # where the code made a call that stays in PyTorch, or a check
        self.is_effect = False  # it runs whether or not anything reads it
        # It depends on real work, so it cannot be computed before a program starts.
        self.is_late: bool = kind in ("step", "state") or any(type(o) is Node and o.is_late for o in operands)

    def root(self) -> Node:
        node = self
        while node.kind == "view":
            node = node.operands[0]
        return node


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict | slice):
        yield from leaves(
            [*value.values()] if isinstance(value, dict) else (value.start, value.stop, value.step)
        )
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return tuple([map_leaves(function, item) for item in value])
    if kind is list:
        return [map_leaves(function, item) for item in value]
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def is_size(value: Any) -> bool:
    return type(value) in (int, Polynomial)


def require(condition: object) -> None:
    if not condition:
        raise Unsupported

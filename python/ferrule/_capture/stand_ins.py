"""What a replay calls in place of a function that writes, or that depends on strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.record import storable
from ferrule._torch.operator import Operator


@storable
def on_a_copy(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return in_place(function, x.clone(), *args, **kwargs)


@storable
def in_place(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    function(x, *args, **kwargs)
    return x


@storable
def on_copies(op: Operator, *values: Any) -> list[Tensor]:
    """The results of a declared operator, and then the new values of what it writes."""
    signature = op.definition.signature
    pairs = [
        (p, value.clone() if p.written and value is not None else value)
        for p, value in zip(signature.arguments, values, strict=True)
    ]
    results = signature.unpack(op.call_public(*(value for _, value in pairs)))
    return [*results, *(value for p, value in pairs if p.written and value is not None)]


@storable
def count_of_tensors(results: Sequence[Any]) -> int:
    return sum(result is not None for result in results)


# A program may lay a tensor out otherwise than PyTorch did.
@storable
def _view(x: Tensor, /, *sizes: Any, **named: Any) -> Tensor:
    return x.contiguous().view(*sizes, **named)


@storable
def _view_as_complex(input: Tensor) -> Tensor:
    return torch.view_as_complex(input.clone(memory_format=torch.contiguous_format))


@storable
def _searchsorted(*args: Any, **options: Any) -> Tensor:
    """It warns of strides."""
    return torch.searchsorted(*(x.contiguous() if isinstance(x, Tensor) else x for x in args), **options)


PORTABLE: dict[Any, Any] = {
    torch.searchsorted: _searchsorted,
    torch.view_as_complex: _view_as_complex,
    torch.ops.aten.view: _view,
    torch.ops.aten.view.default: _view,
    Tensor.view_as: Tensor.reshape_as,
    Tensor.view: _view,
}

"""Results that stay outside the graph, but that a formula uses, such as a norm's inverse deviation.

They are constants to a first derivative and not to a second, which would be silently wrong.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.signature import map_tensors, storages

_local = threading.local()


class _Underived(torch.autograd.Function):
    """The value, tied to the tensors that it may depend on. It objects only if it is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(objection: Callable[[], None], value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.objection, ctx.count = inputs[0], len(inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if grads[0] is not None:
            ctx.objection()
        return (None,) * ctx.count

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        ctx.objection()


def underived(label: str, name: str, value: Tensor, sources: Sequence[Tensor], raises: bool) -> Tensor:
    """It may be a constant indeed, so plain autograd, which has always allowed it, only warns."""

    def objection() -> None:
        message = (
            f"{label}: a second derivative would take its result {name} for a constant. Give the operator a "
            f"`reference`, and have its formula name every argument; or give `grad_{name}` a part in the "
            "formula."
        )
        if raises:
            raise NotImplementedError(message)
        warnings.warn(message, stacklevel=2)

    return _Underived.apply(objection, value, *sources)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def in_use(values: Sequence[Any]) -> Iterator[None]:
    outer: set[int] = getattr(_local, "storages", set())
    _local.storages = outer | storages(values)
    try:
        yield
    finally:
        _local.storages = outer


def detached_where_accounted_for(definition: Definition, values: list[Any]) -> list[Any]:
    """A backward operator with formulas of its own, and none for such a result, has allowed for it in those,
    as ATen's do."""
    known = getattr(_local, "storages", None)
    if not known or not definition.formulas:
        return values
    return [
        value
        if any(p.name in f.inputs for f in definition.formulas)
        else map_tensors(lambda t: t.detach() if private.storage_of(t) in known else t, value)
        for p, value in zip(definition.signature.arguments, values, strict=True)
    ]

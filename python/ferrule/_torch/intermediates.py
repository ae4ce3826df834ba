"""Outputs that a formula uses, but whose gradient none names, such as a norm's inverse deviation.

They are constants to a first derivative and not to a second, which would be silently wrong.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_local = threading.local()


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def anchor(inputs: Sequence[Tensor]) -> Tensor:
    """An empty tensor that depends on these, and keeps none of their memory."""
    return _Anchor.apply(*(t for t in inputs if t.requires_grad))  # type: ignore[no-untyped-call]


class _Underived(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.count = inputs[0], len(inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if grads[0] is not None:
            raise NotImplementedError(ctx.message)
        return (None,) * ctx.count

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(ctx.message)


def underived(label: str, name: str, value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """The value, tied to the tensors that it may depend on. It raises only if it is differentiated."""
    message = (
        f"{label}: a second derivative would take its result {name} for a constant. Give the operator a "
        "`reference`, and have its formula name every argument; or give the result's gradient a part in the "
        f"formula; or, if it is a constant, write `{name}.detach()` there."
    )
    return _Underived.apply(message, value, *sources)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """While a formula runs that was given one, or that is a derivative of such a formula."""
    outer, _local.are_in_use = are_in_use(), True
    try:
        yield
    finally:
        _local.are_in_use = outer


def are_in_use() -> bool:
    return getattr(_local, "are_in_use", False)


@contextlib.contextmanager
def transforming() -> Iterator[None]:
    """Tells the calls that this one makes that they are part of a transform, wherever PyTorch no longer
    shows it."""
    outer, _local.is_transforming = is_transforming(), True
    try:
        yield
    finally:
        _local.is_transforming = outer


def is_transforming() -> bool:
    return getattr(_local, "is_transforming", False)


def is_special() -> bool:
    return any(vars(_local).values())

"""Operators that a compiler cannot see into, and so keeps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrule._build.paths import COPY
from ferrule._torch import private
from ferrule._torch.signature import tensors

_DROPS_CLONES = torch.__version__ < "2.15"
_NAMESPACE = "_ferrule_saved"
_library_for = functools.cache(lambda namespace: private.lasting_library(namespace, "FRAGMENT"))


def _define(
    schema: str,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    namespace: str = _NAMESPACE + COPY,
) -> private.OpOverload:
    """An operator of `x`, or of `x, like, ...`, that is linear in `x` and is its own transpose.

    torch.library.register_autograd would serve neither torch.func nor forward mode.
    """
    library = _library_for(namespace)
    name = library.define(schema)
    op = private.defined_operator(f"{namespace}::{name}")

    def forward(ctx: Any, run: Callable[[], Tensor], x: Tensor, *rest: Any) -> Tensor:
        ctx.rest, ctx.unused = rest[1:], (None,) * len(rest)
        if rest:
            ctx.save_for_backward(x)
            ctx.save_for_forward(rest[0])
        return run()

    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, op(grad, *ctx.saved_tensors, *ctx.rest), *ctx.unused

    def jvp(ctx: Any, _: None, tangent: Tensor, *unused: Any) -> Any:
        return private.on_primals(lambda given: [op(*given, *ctx.rest)], [tangent, *ctx.saved_tensors])[0]

    apply = private.applied_at_this_level(name, forward, backward, jvp)

    def autograd(keys: Any, *args: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()

        def run() -> Any:
            is_nested = private.transforms_active()
            with private.recording_below(grad_enabled) if is_nested else contextlib.nullcontext():
                # A subclass may not know this operator, but what it wraps does.
                if len(args) == 1 and private.wraps_tensors(args[0]):
                    return private.map_wrapped_tensors(op, args[0])
                return private.call_below_autograd(op, keys, args, {})

        return apply(run, *args) if private.in_dual_level() or private.needs_grad(args, {}) else run()

    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_vmap(op, lambda _, dims, *args: (op(*args), dims[:2][-1]), lib=library)
    return op


def _zeros_or_refusal(x: Tensor, like: Tensor, message: str) -> Tensor:
    if x.any():
        raise RuntimeError(message)
    return torch.zeros_like(like)


# Stands for a linear map that nobody has given. All that is known of it is that it takes zeros to zeros, and
# a compiled graph or a checkpoint passes zeros for each result that the loss does not use.
unknown_map = _define(
    "unknown_map(Tensor x, Tensor like, str message) -> Tensor",
    _zeros_or_refusal,
    lambda x, like, message: torch.empty_like(like),
)
_snapshot = _define("snapshot(Tensor x) -> Tensor", torch.clone, torch.empty_like)


@functools.cache
def barrier() -> Callable[[Any], None]:
    """Gives a function that rewrites tensors with their own values. A compiler keeps every call, in order,
    and merges nothing that lies between two."""
    # Compiled packages name it, so every copy of Ferrule shares one.
    copy = private.find_operator(f"{_NAMESPACE}::barrier")
    if copy is None:
        copy = _define("barrier(Tensor x) -> Tensor", torch.clone, torch.empty_like, _NAMESPACE)
        private.keep_every_call(copy)

    def rewrite(value: Any) -> None:
        for tensor in tensors(value):
            tensor.copy_(copy(tensor))

    return rewrite


def snapshot(tensor: Tensor) -> Tensor:
    """A copy of a tensor's old value. Before 2.15, torch.compile may drop a clone of its function's input,
    and read the input in backward after it was overwritten."""
    copy: Tensor = _snapshot(tensor) if _DROPS_CLONES and private.is_being_compiled() else tensor.clone()
    return copy

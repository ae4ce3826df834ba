"""Autograd, forward mode and the transforms of torch.func."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils import _pytree

from ferrule._torch.private.dispatch import AUTOCAST_KEYS, key_set, unwatched
from ferrule._torch.private.operators import written_by
from ferrule._torch.private.tensors import functorch, is_wrapped, wraps_tensors

transforms_active = torch._C._are_functorch_transforms_active

_any_requires_grad = torch._C._any_requires_grad
_grad_enabled = torch.is_grad_enabled
is_jit_tracing = torch._C._is_tracing
has_overrides = torch.overrides.has_torch_function
_below_autograd = torch._C._AutoDispatchBelowAutograd
_after_autograd = torch._C._after_autograd_keyset


def watched(*tensors: Any) -> bool:
    """Whether a call must go through autograd, __torch_function__ or a tracer. Every wrapper asks."""
    return (
        has_overrides(tensors or (None,))
        or forward_ad._current_level >= 0
        or (_grad_enabled() and _any_requires_grad(*tensors))
        or is_jit_tracing()
    )


_USUALLY_INCLUDED = key_set("BackendSelect", "ADInplaceOrView")
_EXCLUDABLE, _USUALLY_EXCLUDED = (
    key_set("AutocastCPU", "AutogradFunctionality", "ADInplaceOrView"),
    key_set("AutocastCPU"),
)


def is_autograd_first() -> bool:
    """Whether gradients are on, and nothing in this thread would see a call before autograd does."""
    return (
        torch._C._dispatch_tls_local_include_set() == _USUALLY_INCLUDED
        and torch._C._dispatch_tls_local_exclude_set() & _EXCLUDABLE == _USUALLY_EXCLUDED
        and _grad_enabled()
        and not (torch._C._len_torch_function_stack() or forward_ad._current_level >= 0 or _has_traced_duals)
    )


def needs_grad(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return _grad_enabled() and _any_requires_grad(*args, **kwargs)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


_has_traced_duals = False


def in_compiled_dual_level() -> bool:
    """A graph from torch.compile enters its level without telling forward_ad. Asking C++ takes an exception,
    so we ask only once a tracer has been seen within a level."""
    global _has_traced_duals
    if forward_ad._current_level >= 0:
        _has_traced_duals = _has_traced_duals or (
            "torch._dynamo" in sys.modules and torch._guards.TracingContext.try_get() is not None
        )
        return False
    if transforms_active() and any(
        each.key() == functorch.TransformType.Jvp for each in functorch.get_interpreter_stack()
    ):
        return True
    if not _has_traced_duals:
        return False
    with contextlib.suppress(RuntimeError), unwatched(), torch.inference_mode(False):
        torch._make_dual(torch.empty(0), torch.empty(0), level=0)
        return True
    return False


@contextlib.contextmanager
def known_dual_level() -> Iterator[None]:
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


def may_be_differentiated_twice(tensor: torch.Tensor) -> bool:
    levels = 0
    while functorch.is_gradtrackingtensor(tensor) or functorch.is_batchedtensor(tensor):
        levels += functorch.is_gradtrackingtensor(tensor)
        tensor = functorch.get_unwrapped(tensor)
    return levels > 1 or tensor.requires_grad


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these may be part of something that `detach` would cut them off from."""
    return transforms_active() or in_dual_level() or any(map(is_wrapped, tensors))


def plain_apply(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function with these methods, less the Python that looks for transforms."""
    kind: Any = type(
        name, (torch.autograd.Function,), {method.__name__: staticmethod(method) for method in methods}
    )
    return super(torch.autograd.Function, kind).apply


def applied_at_this_level(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function with these methods, for an Autograd kernel. Under torch.func such a kernel is
    called once for each transform, as PyTorch's own are."""
    members = {method.__name__: staticmethod(method) for method in methods}
    ordinary: Any = type(name, (torch.autograd.Function,), members)
    single_level: Any = type(name, (torch.autograd.function._SingleLevelFunction,), members)

    def apply(*args: Any) -> Any:
        if not transforms_active():
            return ordinary.apply(*args)
        with enable_single_level_autograd_function():
            return single_level.apply(*args)

    return apply


@contextlib.contextmanager
def recording_below(grad_enabled: bool) -> Iterator[None]:
    """A Function's forward turns both kinds of derivative off, for the outer transforms too."""
    with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True), _below_autograd():
        yield


def on_primals(function: Callable[..., Any], *groups: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
    """For a Function's jvp, within a kernel. Calls `function` on these lists less their tangents, as code
    that may
    start transforms of its own, and that outer transforms differentiate."""

    def each(change: Callable[[torch.Tensor], Any], tensors: Iterable[torch.Tensor | None]) -> list[Any]:
        return [None if t is None else change(t) for t in tensors]

    with forward_ad._set_fwd_grad_enabled(True):
        if not transforms_active():
            return tuple(
                function(*(each(lambda t: forward_ad.unpack_dual(t).primal, group) for group in groups))
            )
        interpreter = retrieve_current_functorch_interpreter()
        if interpreter.key() != functorch.TransformType.Jvp:
            raise NotImplementedError(
                "a Ferrule operator takes no dual tensor made inside torch.func.grad; use torch.func.jvp"
            )
        level = interpreter.level()
        # Within a transform's kernel nearly every key is off, even those of conjugates and of lazy zeros.
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, AUTOCAST_KEYS), interpreter.lower():
            results = function(
                *(each(lambda t: functorch._unwrap_for_grad(t, level), group) for group in groups)
            )
        return tuple(each(lambda t: functorch._wrap_for_grad(t, level), results))


batched, unbatched = functorch._add_batch_dim, functorch._unwrap_batched


def innermost_vmap() -> tuple[int, int, str]:
    """Its level, batch size and randomness."""
    interpreter: Any = retrieve_current_functorch_interpreter()
    return interpreter.level(), interpreter.batch_size(), interpreter.randomness()


def below_vmap() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(key_set("FuncTorchBatched"))


def below_vmap_mode() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(key_set("FuncTorchVmapMode"))


def call_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _below_autograd():
        return op.redispatch(keys & _after_autograd, *args, **kwargs)


def skipped_without_derivatives(op: OpOverload, autograd: Callable[..., Any]) -> Callable[..., Any]:
    """An Autograd kernel that passes a call under no_grad straight on."""
    redispatch = op._handle.redispatch_boxed

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _grad_enabled() or forward_ad._current_level >= 0 or _has_traced_duals or transforms_active():
            return autograd(keys, *args, **kwargs)
        return redispatch(keys & _after_autograd, *args, **kwargs)

    return kernel


def counting_outer_writes(op: OpOverload) -> Callable[..., Any]:
    """An ADInplaceOrView kernel. The runtime bumps the version of what a subclass wraps, but autograd reads
    the outer one."""
    redispatch, python = op._handle.redispatch_boxed, torch._C.DispatchKey.Python

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(python):
            written = _pytree.tree_leaves(written_by(op, args, kwargs))
            wrappers: list[Any] = [t for t in written if wraps_tensors(t)]
            torch.autograd.graph.increment_version(wrappers)
        return redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)

    return kernel


def below_autograd() -> Any:
    return _below_autograd()

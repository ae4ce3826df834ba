"""Storages, views and wrappers of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch.utils import _python_dispatch

functorch = torch._C._functorch
is_wrapped = functorch.is_functorch_wrapped_tensor


JAGGED = "torch.nested._internal.nested_tensor"


SWAPS_STORAGES = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(a: Any, b: Any) -> None:
    """Exchanges what two storages hold, under all their tensors."""
    a._swap_data_ptr_(b)


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor has it too. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def untracked() -> Any:
    """In this context, a view is a tensor of its own."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def storage_of(tensor: torch.Tensor) -> int:
    """A number that tensors share if they share a storage."""
    while is_wrapped(tensor) and not torch._is_functional_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_real(tensor: torch.Tensor) -> bool:
    """False for a subclass, and for what a tracer has put in a tensor's place."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (
        torch._is_functional_tensor(tensor) or is_wrapped(tensor)
    )


is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # under is_grads_batched
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
negated_view = torch._neg_view
wraps_tensors = _python_dispatch.is_traceable_wrapper_subclass


def map_wrapped_tensors(function: Callable[..., Any], tensor: Any) -> Any:
    return _python_dispatch.transform_subclass(tensor, lambda _, inner: function(inner))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_ordinary_view(tensor: torch.Tensor) -> bool:
    """False for the views that autograd will not let be written, such as those of unbind."""
    autograd: Any = torch._C._autograd
    return autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def tensor_without_data(kind: Any, like: torch.Tensor) -> Any:
    """A CPU tensor of a subclass that has __torch_dispatch__, with the geometry of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
    )


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors have its storage, whether Python or only C++ holds them."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses a tensor that has a weak reference or is in a graph."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__

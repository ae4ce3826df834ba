"""Makes a library's `allocator` PyTorch's PrivateUse1 device, with the operators that concern only memory."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from ferrule._torch import bridge, private

# These change only a tensor's geometry, so the CPU's kernels serve.
_GEOMETRY = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
_allocator: int | None = None


def _own_name() -> str:
    return torch.device("privateuseone").type


def _allocate(like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    size = like.untyped_storage().nbytes() + offset * like.element_size()
    memory = bridge.lib.fr_torch_device_memory(_allocator, size)
    if not memory:
        raise torch.OutOfMemoryError(
            f"the {_own_name()} device is out of memory: tried to allocate {size} bytes"
        )
    with private.untracked():
        flat = torch.from_dlpack(_new_capsule(memory, _CAPSULE_NAME, None))
        return flat.view(like.dtype).as_strided(like.shape, like.stride(), offset)


def _empty(op: Any, *geometry: Any, device: torch.device, **options: Any) -> torch.Tensor:
    if device.index not in (None, 0):
        raise RuntimeError(f"there is no {device}: the {_own_name()} back end has one device")
    return _allocate(op(*geometry, device="meta", **options))


def _resize(tensor: torch.Tensor, size: list[int], memory_format: Any = None) -> torch.Tensor:
    """Imported memory cannot grow, so a tensor that outgrows it moves, and its other views stay behind."""
    like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    if like.shape == tensor.shape and memory_format is None:
        return tensor
    offset, held = int(tensor.storage_offset()), tensor.untyped_storage().nbytes() // tensor.element_size()
    with private.untracked():
        if like.numel() and offset + like.numel() > held:
            grown = _allocate(like, offset)
            if held:
                grown.as_strided([held], [1], 0).copy_(tensor.as_strided([held], [1], 0))
            tensor.data = grown
        return tensor.as_strided_(like.shape, like.stride(), offset)


def check_name(name: str) -> None:
    taken = _own_name()
    if taken != "privateuseone" and (taken != name or _allocator is None):
        raise RuntimeError(
            f"cannot start the {name} back end: a process has one such device, and this one has {taken}"
        )


@functools.cache
def _register(name: str) -> list[torch.library.Library]:
    private.start_private_use_backend(name)
    library = private.lasting_library("aten", "IMPL", "PrivateUse1")
    library.impl("resize_", _resize)
    for short_name in ("empty.memory_format", "empty_strided"):
        library.impl(short_name, functools.partial(_empty, private.find_operator(f"aten::{short_name}")))
    for short_name in _GEOMETRY.split():
        op = private.find_operator(f"aten::{short_name}")
        if not private.has_kernel(f"aten::{short_name}", "PrivateUse1"):
            library.impl(
                short_name, lambda *args, op=op, **kwargs: private.call_kernel(op, "CPU", args, kwargs)
            )
    # Autocast then reaches the entries that ask for it, and leaves other operators as they are.
    everything = private.lasting_library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    getattr(torch, name).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return [library, everything]


def start(name: str, allocator: int) -> None:
    """After a reload, new tensors come from the new allocator, and old ones go back to their own."""
    global _allocator
    _register(name)
    _allocator = allocator

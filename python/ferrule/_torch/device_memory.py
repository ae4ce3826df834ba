"""Makes a library's `allocator` PyTorch's PrivateUse1 device, with the operators that concern only memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferrule._torch import bridge, private

# These change only a tensor's geometry, so the CPU's kernels serve.
_GEOMETRY = (
    "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to set_.source_Storage "
    "set_.source_Tensor"
)

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
_allocator: int | None = None
_count = 1  # of the devices


def _own_name() -> str:
    return torch.device("privateuseone").type


def _allocate(like: torch.Tensor, device: torch.device, offset: int = 0) -> torch.Tensor:
    _check_index(device)
    if device.index:
        private.backward_on_this_thread()
    size = like.untyped_storage().nbytes() + offset * like.element_size()
    memory = bridge.lib.fr_torch_device_memory(_allocator, device.index or 0, size)
    if not memory:
        raise torch.OutOfMemoryError(
            f"the {_own_name()} device is out of memory: tried to allocate {size} bytes"
        )
    with private.untracked():
        flat = torch.from_dlpack(_new_capsule(memory, _CAPSULE_NAME, None))
        return flat.view(like.dtype).as_strided(like.shape, like.stride(), offset)


def _check_index(device: torch.device) -> None:
    if (device.index or 0) >= _count:
        count = f"{_count} devices" if _count > 1 else "one device"
        raise RuntimeError(f"there is no {device}: the {_own_name()} back end has {count}")


def _empty(op: Any, *geometry: Any, device: torch.device, **options: Any) -> torch.Tensor:
    return _allocate(op(*geometry, device="meta", **options), device)


def _storage(size: int, device: torch.device) -> torch.UntypedStorage:
    return _allocate(torch.empty(size, dtype=torch.uint8, device="meta"), device).untyped_storage()


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new_storage(cls: Any, *args: Any, device: Any = None, **options: Any) -> Any:
    """PyTorch's own constructor would follow the null pointer that it has for this device's allocator."""
    if device is None or torch.device(device).type != _own_name():
        return super(torch.UntypedStorage, cls).__new__(cls, *args, device=device, **options)
    _check_index(torch.device(device))
    if not args or isinstance(args[0], int):
        return _storage(torch.UntypedStorage(*args, device="meta", **options).nbytes(), torch.device(device))
    return torch.UntypedStorage(*args, **options).to(device=torch.device(device))


def _grow(storage: torch.UntypedStorage, like: torch.Tensor, offset: int) -> None:
    """Gives the storage, and so all its views, room for a tensor like this one at that offset."""
    held, needed = storage.nbytes(), like.untyped_storage().nbytes() + offset * like.element_size()
    if not like.numel() or needed <= held:
        return
    if not private.SWAPS_STORAGES:
        raise RuntimeError(
            f"this release of PyTorch cannot grow a shared storage on the {_own_name()} device, from "
            f"{held} to {needed} bytes"
        )
    grown, spare = _storage(needed, storage.device), _storage(0, storage.device)
    if held:
        bytes_in(grown)[:held].copy_(bytes_in(storage))
    private.swap_memory(storage, spare)  # PyTorch swaps unequal sizes only if one is 0
    private.swap_memory(storage, grown)


def _resize(tensor: torch.Tensor, size: list[int], memory_format: Any = None) -> torch.Tensor:
    like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    if like.shape == tensor.shape and memory_format is None:
        return tensor
    offset, storage = int(tensor.storage_offset()), tensor.untyped_storage()
    held = storage.nbytes() // tensor.element_size()
    with private.untracked():
        if private.SWAPS_STORAGES or private.shares_storage(tensor):
            _grow(storage, like, offset)
        elif like.numel() and offset + like.numel() > held:
            grown = _allocate(like, tensor.device, offset)
            if held:
                grown.as_strided([held], [1], 0).copy_(tensor.as_strided([held], [1], 0))
            tensor.data = grown
        return tensor.as_strided_(like.shape, like.stride(), offset)


def _set(
    tensor: torch.Tensor, storage: Any, offset: int, size: list[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    like = torch.empty(size, dtype=tensor.dtype, device="meta")
    like = torch.empty_strided(size, stride or like.stride(), dtype=tensor.dtype, device="meta")
    storage = storage.untyped()
    if storage.device == tensor.device:  # or PyTorch refuses
        _grow(storage, like, offset)
    op = torch.ops.aten.set_.source_Storage_storage_offset
    return private.call_kernel(op, "CPU", (tensor, storage, offset, size, like.stride()), {})


def _with_signs(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A view that is conjugated and negated once more, where `like` is."""
    tensor = tensor.conj() if like.is_conj() else tensor
    return private.negated_view(tensor) if like.is_neg() else tensor


def _copy_with_signs(source: torch.Tensor, to: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """PyTorch would resolve a conjugate or negative view by a copy, and so arrive here again."""
    values = _with_signs(_with_signs(source, source).cpu(), source).to(to.dtype)
    _with_signs(to, to).copy_(_with_signs(values, to).resolve_conj().resolve_neg())
    return to


def _selected(device: Any) -> contextlib.AbstractContextManager[None]:
    """`torch.NAME.device`, which PyTorch enters as it moves a storage."""
    if device is not None:
        _check_index(torch.device(_own_name(), device) if isinstance(device, int) else torch.device(device))
    return contextlib.nullcontext()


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
    library.impl("set_", lambda tensor: tensor.set_(_storage(0, tensor.device)))
    library.impl("set_.source_Storage_storage_offset", _set)
    for short_name in ("empty.memory_format", "empty_strided"):
        library.impl(short_name, functools.partial(_empty, private.find_operator(f"aten::{short_name}")))
    for short_name in _GEOMETRY.split():
        op = private.find_operator(f"aten::{short_name}")
        if not private.has_kernel(f"aten::{short_name}", "PrivateUse1"):
            library.impl(
                short_name, lambda *args, op=op, **kwargs: private.call_kernel(op, "CPU", args, kwargs)
            )
    signs = private.lasting_library("aten", "IMPL")
    for key in ("Conjugate", "Negative"):
        signs.impl("_copy_from", _copy_with_signs, key)
    # Autocast then reaches the entries that ask for it, and leaves other operators as they are.
    everything = private.lasting_library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    getattr(torch, name).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    getattr(torch, name).device = _selected
    getattr(torch, name).device_count = lambda: _count
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)  # type: ignore[method-assign]
    torch.UntypedStorage.new = lambda self: type(self)(device=self.device)  # type: ignore[method-assign]
    return [library, signs, everything]


def start(name: str, allocator: int, count: int) -> None:
    """After a reload, new tensors come from the new allocator, and old ones go back to their own."""
    global _allocator, _count
    _register(name)
    _allocator, _count = allocator, count

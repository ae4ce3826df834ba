"""Runs on the CPU the operators that a back end has no kernel for."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ferrule._torch import private
from ferrule._torch.device_memory import bytes_in
from ferrule._torch.signature import map_tensors, tensors

_aten = torch.ops.aten
_libraries: list[torch.library.Library] = []


def _like(t: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    made = torch.empty(0, dtype=t.dtype, device=storage.device)
    made.set_(storage, t.storage_offset(), t.shape, t.stride())
    return made.conj() if t.is_conj() else made


def _device_of(op: Any, given: list[Any]) -> torch.device:
    """As on a GPU, a number or an index may lie on the CPU."""
    own = [
        t
        for t in tensors(given)
        if not t.is_cpu or (t.ndim and not ("index" in op.name() and not t.is_floating_point()))
    ]
    devices = {t.device for t in own} or {
        torch.device(v.type, v.index or 0) for v in given if isinstance(v, torch.device)
    }
    if len(devices) != 1:
        raise RuntimeError(
            f"{op.name()}: its tensors must be on one device, got {' and '.join(sorted(map(str, devices)))}"
        )
    return devices.pop()


def _on_cpu(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Whole storages are copied, so that arguments which overlap still do."""
    if op.name().startswith("aten::_copy_from"):
        raise NotImplementedError("the back end needs a kernel for _copy_from")
    device, storages, copies = _device_of(op, [*args, *kwargs.values()]), dict[int, Any](), dict[int, Any]()

    def send(t: torch.Tensor) -> torch.Tensor:
        if t.is_cpu:
            return t
        if (key := private.storage_of(t)) not in storages:
            before = bytes_in(t.untyped_storage()).cpu()
            storages[key] = t.untyped_storage(), before.clone().untyped_storage(), before
        return copies.setdefault(id(t), (t, _like(t, storages[key][1])))[1]

    def sent(value: Any) -> Any:
        return torch.device("cpu") if isinstance(value, torch.device) else map_tensors(send, value)

    def fetch(result: torch.Tensor) -> torch.Tensor:
        for t, copy in copies.values():
            if result is copy and any(t is own for own in written):
                return t
        for own, copy, _ in storages.values():
            if result.untyped_storage() is copy:
                return _like(result, own)
        return result.to(device)

    moved = tuple(map(sent, args)), {name: sent(value) for name, value in kwargs.items()}
    # The 2 of `x % 2` arrives as a number, which only the overload for a Scalar takes.
    results = (op if private.accepts(op, *moved) else op.overloadpacket)(*moved[0], **moved[1])
    written = [t for t in tensors(private.written_by(op, args, kwargs)) if not t.is_cpu]
    for t in written:
        own, copy = t.untyped_storage(), copies[id(t)][1]
        if (t.shape, t.stride()) != (copy.shape, copy.stride()):
            if not (own.nbytes() or private.SWAPS_STORAGES):  # it cannot grow, and has nothing to share
                key, own = (
                    private.storage_of(t),
                    bytes_in(copy.untyped_storage()).to(t.device).untyped_storage(),
                )
                storages[key] = own, *storages[key][1:]
            t.set_(own, copy.storage_offset(), copy.shape, copy.stride())
    for own, copy, before in storages.values():  # a batch norm writes what its schema does not mark
        if not torch.equal(after := bytes_in(copy), before):
            bytes_in(own)[: len(after)].copy_(after)
    return (
        tuple(map_tensors(fetch, own) for own in results)
        if type(results) is tuple
        else map_tensors(fetch, results)
    )


def _convolution_backward(grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    return _on_cpu(_aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *rest)


def turn(on: bool) -> None:
    while _libraries:
        private.unregister(_libraries.pop())
    if on:
        _libraries.append(private.lasting_library("_", "IMPL"))
        _libraries[0].fallback(_on_cpu, "PrivateUse1")
        # PyTorch's own kernels for these two only raise.
        _libraries.append(private.lasting_library("aten", "IMPL", "PrivateUse1"))
        for name, kernel in (
            ("convolution_overrideable", functools.partial(_on_cpu, _aten.convolution.default)),
            ("convolution_backward_overrideable", _convolution_backward),
        ):
            if not private.has_kernel(f"aten::{name}", "PrivateUse1"):
                _libraries[1].impl(name, kernel)

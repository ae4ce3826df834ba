"""Converts between Python's values and the runtime's fr_value."""

from __future__ import annotations

import ctypes as c
from collections.abc import Sequence
from typing import Any

import torch

from ferrule import _native, _private
from ferrule._native import lib
from ferrule._signature import Param

_DTYPES = [getattr(torch, name, None) for name in _native.DTYPES.split()]
_DEVICES = ["cpu", "cuda", "privateuseone", "meta", "xpu", "mps"]
_SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_HANDLES = "_ferrule"

_handle_ops = torch.library.Library(_HANDLES, "FRAGMENT")
_handle_ops.define("borrow(int address) -> Tensor")
_handle_ops.define("lend(Tensor tensor) -> int")
with _native.context() as _ctx:
    _ctx.check(lib.fr_torch_start(_ctx), ImportError)
    _ctx.check(lib.fr_torch_register_handle_ops(_ctx, _HANDLES.encode()), ImportError)
_borrow, _lend = torch.ops._ferrule.borrow.default, torch.ops._ferrule.lend.default


def _item_type(code: str) -> Any:
    return (
        _native.Tensor
        if code in ("T", "?T")
        else {"i": c.c_int64, "f": c.c_double, "b": c.c_bool}.get(code, _native.Value)
    )


def device_kind(device: torch.device) -> int:
    """Its fr_device_type."""
    if device.type in _DEVICES:
        return _DEVICES.index(device.type)
    return 2 if torch.device("privateuseone") == torch.device(device.type) else len(_DEVICES)


def _device(device: torch.device) -> _native.Device:
    return _native.Device(device_kind(device), -1 if device.index is None else device.index)


def decode_device(device: _native.Device) -> torch.device | None:
    if device.type >= len(_DEVICES):
        return None
    kind = _DEVICES[device.type]
    return torch.device(f"{kind}:{device.index}" if device.index >= 0 else kind)


def encode_scalar(value: Any) -> _native.Scalar:
    value = value.item() if isinstance(value, torch.Tensor) else _private.hint(value)
    dtype = next(dtype for kind, dtype in _SCALARS.items() if isinstance(value, kind))
    whole = int(value.real) if abs(value.real) < 2**64 else 0
    return _native.Scalar(_DTYPES.index(dtype), whole, value.real, value.imag)


def decode_scalar(scalar: _native.Scalar) -> complex:
    forms = (bool(scalar.integer), scalar.integer, scalar.real, complex(scalar.real, scalar.imaginary))
    by_dtype = {_DTYPES.index(dtype): form for dtype, form in zip(_SCALARS.values(), forms, strict=True)}
    if scalar.dtype not in by_dtype:
        raise RuntimeError("a Scalar's dtype must be FR_BOOL, FR_INT64, FR_FLOAT64 or FR_COMPLEX128")
    return by_dtype[scalar.dtype]


def _integer(value: Any) -> int:
    known = _private.hint(value)
    return _native.UNKNOWN if known is None else int(known)


class Encoder:
    """Holds the memory that its values point into. With no context, tensors have shapes but no data."""

    def __init__(self, ctx: _native.Context | None = None) -> None:
        self.ctx = ctx
        self.alive: list[Any] = []

    def values(self, params: Sequence[Param], values: Sequence[Any]) -> Any:
        return self.array(_native.Value, [self.value(p.code, v) for p, v in zip(params, values, strict=True)])

    def array(self, item_type: Any, items: Sequence[Any]) -> Any:
        self.alive.append((item_type * len(items))(*items))
        return self.alive[-1]

    def tensor(self, tensor: torch.Tensor | None) -> _native.Tensor:
        encoded = _native.Tensor()
        if tensor is not None and self.ctx:
            self.ctx.check(lib.fr_torch_adopt(self.ctx, _lend(tensor), c.byref(encoded)))
        elif tensor is not None:
            encoded.dtype = _DTYPES.index(tensor.dtype) if tensor.dtype in _DTYPES else len(_DTYPES)
            encoded.rank = tensor.ndim
            encoded.sizes = self.array(c.c_int64, [_integer(size) for size in tensor.shape])
            encoded.strides = self.array(c.c_int64, [_integer(stride) for stride in tensor.stride()])
            encoded.device = _device(tensor.device)
        return encoded

    def plain(self, code: str, value: Any) -> Any:
        if code in ("T", "?T"):
            return self.tensor(value)
        if code == "i":
            return _integer(value)
        if code in "fb":
            return _private.hint(value)
        if code == "S":
            return encode_scalar(value)
        if code == "s":
            self.alive.append(value.encode())
            return self.alive[-1]
        if code == "d":
            return _DTYPES.index(value) if value in _DTYPES else len(_DTYPES)
        return _device(torch.device(value)) if code == "D" else 0

    def value(self, code: str, value: Any) -> _native.Value:
        encoded = _native.Value(absent=value is None)
        code = code.removeprefix("?")
        if value is not None and code[0] == "[":
            item_type = _item_type(code[1:])
            encode = self.value if item_type is _native.Value else self.plain
            items = self.array(item_type, [encode(code[1:], item) for item in value])
            encoded.list = _native.List(c.addressof(items), len(items))
        elif value is not None:
            setattr(encoded, code, self.plain(code, value))
        return encoded


def _decode_tensor(tensor: _native.Tensor) -> torch.Tensor | None:
    if not tensor.dtype:
        return None
    view = _borrow(c.addressof(tensor))
    # Without a handle the memory is a kernel's scratch, which a careless hook could outlive.
    return view if tensor.handle else view.clone()


def decode(code: str, value: _native.Value) -> Any:
    code = code.removeprefix("?")
    if value.absent:
        return None
    if code[0] == "[":
        item_type = _item_type(code[1:])
        items = (item_type * value.list.size).from_address(value.list.data or 0)
        if item_type is _native.Value:
            return [decode(code[1:], item) for item in items]
        return [_decode_tensor(item) for item in items] if item_type is _native.Tensor else list(items)
    if code == "T":
        return _decode_tensor(value.T)
    if code == "D":
        return decode_device(value.D)
    if code == "S":
        return decode_scalar(value.S)
    plain = getattr(value, code)
    return plain.decode(errors="replace") if code == "s" else _DTYPES[plain] if code == "d" else plain


def check_shapes(op: _native.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Runs the contract's own C on the shapes, which may be symbolic, and raises in its words."""
    encoder = Encoder()
    with _native.context() as ctx:
        ctx.check(lib.fr_check_shapes(ctx, c.byref(op), encoder.values(params, values), len(params)))


def check_call(op: _native.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Also checks overlap and elements, which takes real tensors."""
    with _native.context() as ctx:
        encoder = Encoder(ctx)
        ctx.check(lib.fr_check_call(ctx, c.byref(op), encoder.values(params, values), len(params)))


def check_elements(op: _native.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Checks the clauses on elements of tensors on any device, on host copies of those that they read."""

    def is_read(param: Param, value: Any) -> bool:
        if op.abi_version > 1:
            return bool(param.flags & _native.ELEMENTS) and value is not None
        return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())

    with _native.context() as ctx:
        shapes, data = Encoder(), Encoder(ctx)
        encoded = [
            data.value(param.code, value.cpu()) if is_read(param, value) else shapes.value(param.code, value)
            for param, value in zip(params, values, strict=True)
        ]
        ctx.check(lib.fr_check_elements(ctx, c.byref(op), shapes.array(_native.Value, encoded), len(params)))

"""Converts between Python's values and the runtime's fr_value."""

from __future__ import annotations

import ctypes as c
from collections.abc import Sequence
from typing import Any

import torch

from ferrule._runtime import abi, operators
from ferrule._runtime.abi import lib
from ferrule._runtime.operators import Param
from ferrule._torch import bridge, private

_DTYPES = [getattr(torch, name, None) for name in abi.DTYPES]
_FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d
_ENUMS = {torch.strided: 0, torch.sparse_coo: 1} | {name: number for number, name in enumerate(_FORMATS)}
_SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def plain(value: Any) -> Any:
    """With a dtype or a device as its name, and a layout or a memory format as its number."""
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.").partition(":")[0]
    return _ENUMS[value] if isinstance(value, torch.layout | torch.memory_format) else value


def dtype_number(dtype: torch.dtype) -> int:
    """Its fr_dtype, or one past the last."""
    return _DTYPES.index(dtype) if dtype in _DTYPES else len(_DTYPES)


def device_kind(device: torch.device) -> int:
    """Its fr_device_type."""
    if device.type in abi.DEVICES:
        return abi.DEVICES.index(device.type)
    return 2 if torch.device("privateuseone") == torch.device(device.type) else len(abi.DEVICES)


def _device(device: torch.device) -> abi.Device:
    return abi.Device(device_kind(device), -1 if device.index is None else device.index)


def decode_device(device: abi.Device) -> torch.device | None:
    if device.type >= len(abi.DEVICES):
        return None
    kind = abi.DEVICES[device.type]
    return torch.device(f"{kind}:{device.index}" if device.index >= 0 else kind)


def encode_scalar(value: Any) -> abi.Scalar:
    value = value.item() if isinstance(value, torch.Tensor) else private.hint(value)
    if value is None:  # it depends on data
        return abi.Scalar(_DTYPES.index(torch.int64), abi.UNKNOWN, 0, 0)
    dtype = next(dtype for kind, dtype in _SCALARS.items() if isinstance(value, kind))
    whole = int(value.real) if abs(value.real) < 2**64 else 0
    return abi.Scalar(_DTYPES.index(dtype), whole, value.real, value.imag)


def _integer(value: Any) -> int:
    known = private.hint(value)
    return abi.UNKNOWN if known is None else int(known)


class Encoder:
    """Holds the memory that its values point into. With no context, tensors have shapes but no data."""

    def __init__(self, label: str, ctx: abi.Context | None = None) -> None:
        self.label, self.ctx, self.subject = label, ctx, ""
        self.alive: list[Any] = []

    def values(self, params: Sequence[Param], values: Sequence[Any]) -> Any:
        return self.array(abi.Value, [self.argument(*pair) for pair in zip(params, values, strict=True)])

    def argument(self, param: Param, value: Any) -> abi.Value:
        self.subject = f"{self.label}: {param.name}"
        return self.value(param.code, value)

    def array(self, item_type: Any, items: Sequence[Any]) -> Any:
        self.alive.append((item_type * len(items))(*items))
        return self.alive[-1]

    def tensor(self, tensor: torch.Tensor | None) -> abi.Tensor:
        encoded = abi.Tensor()
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_nested):
            raise RuntimeError(
                f"{self.subject} must be an ordinary strided tensor, not a sparse, nested or opaque one"
            )
        if tensor is not None and self.ctx:
            self.ctx.check(
                bridge.lib.fr_torch_adopt(
                    self.ctx, self.subject.encode(), bridge.lend(tensor), c.byref(encoded)
                )
            )
        elif tensor is not None:
            encoded.dtype = dtype_number(tensor.dtype)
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
            return private.hint(value)
        if code == "S":
            return encode_scalar(value)
        if code == "s":
            self.alive.append(value.encode())
            return self.alive[-1]
        if code == "d":
            return dtype_number(value)
        return _device(torch.device(value)) if code == "D" else 0

    def value(self, code: str, value: Any) -> abi.Value:
        if code == "G":  # only a kernel draws from it
            return abi.Value()
        encoded = abi.Value(absent=value is None)
        code = code.removeprefix("?")
        if value is not None and code[0] == "[":
            item_type = operators.item_type(code[1:])
            encode = self.value if item_type is abi.Value else self.plain
            items = self.array(item_type, [encode(code[1:], item) for item in value])
            encoded.list = abi.List(c.addressof(items), len(items))
        elif value is not None:
            setattr(encoded, code, self.plain(code, value))
        return encoded


def _decode_tensor(tensor: abi.Tensor) -> torch.Tensor | None:
    if not tensor.dtype:
        return None
    view = bridge.borrow(c.addressof(tensor))
    # Without a handle the memory is a kernel's scratch, which a careless hook could outlive.
    return view if tensor.handle else view.clone()


def decode(code: str, value: abi.Value) -> Any:
    code = code.removeprefix("?")
    if value.absent:
        return None
    if code[0] == "[":
        item_type = operators.item_type(code[1:])
        items = (item_type * value.list.size).from_address(value.list.data or 0)
        if item_type is abi.Value:
            return [decode(code[1:], item) for item in items]
        return [_decode_tensor(item) for item in items] if item_type is abi.Tensor else list(items)
    if code == "T":
        return _decode_tensor(value.T)
    if code == "D":
        return decode_device(value.D)
    if code == "S":
        return operators.decode_scalar(value.S)
    if code == "G":
        return tuple(value.G)
    held = getattr(value, code)
    return held.decode(errors="replace") if code == "s" else _DTYPES[held] if code == "d" else held


def check_shapes(op: abi.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Runs the contract's own C on the shapes, which may be symbolic, and raises in its words."""
    encoder = Encoder(op.label.decode())
    with bridge.context() as ctx:
        ctx.check(lib.fr_check_shapes(ctx, c.byref(op), encoder.values(params, values), len(params)))


def check_call(op: abi.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Also checks overlap and elements, which takes real tensors."""
    with bridge.context() as ctx:
        encoder = Encoder(op.label.decode(), ctx)
        ctx.check(lib.fr_check_call(ctx, c.byref(op), encoder.values(params, values), len(params)))


def check_elements(op: abi.Op, params: Sequence[Param], values: Sequence[Any]) -> None:
    """Checks the clauses on elements of tensors on any device, on host copies of those that they read."""

    def is_read(param: Param, value: Any) -> bool:
        if op.abi_version > 1:
            return bool(param.flags & abi.ELEMENTS) and value is not None
        return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())

    with bridge.context() as ctx:
        shapes, data = Encoder(op.label.decode()), Encoder(op.label.decode(), ctx)
        encoded = [
            data.argument(param, value.cpu()) if is_read(param, value) else shapes.argument(param, value)
            for param, value in zip(params, values, strict=True)
        ]
        ctx.check(lib.fr_check_elements(ctx, c.byref(op), shapes.array(abi.Value, encoded), len(params)))

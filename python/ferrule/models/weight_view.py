"""What `weight` gives on a packed layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ferrule._capture import tracer
from ferrule._torch import private


def refuse_write() -> NoReturn:
    raise RuntimeError("a packed weight cannot be changed; change the model before ferrule.accelerate")


def each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def refuse_writes(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    parameters = private.schema_of(func).arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    for parameter in parameters:
        if parameter.alias_info and parameter.alias_info.is_write:
            each_tensor(lambda t: refuse_write() if isinstance(t, kind) else t, given.get(parameter.name))


def _unpacked(value: Any) -> Any:
    return each_tensor(lambda tensor: tensor.read() if isinstance(tensor, WeightView) else tensor, value)


class WeightView(Tensor):
    """Its shape and dtype are free to read, and any other use unpacks a copy. A write to that copy would be
    lost, so it is refused, through views too."""

    read: Callable[[], Tensor]

    @staticmethod
    def of(like: Tensor, read: Callable[[], Tensor]) -> WeightView:
        view = private.tensor_without_data(WeightView, like)
        view.read = read
        return view

    @staticmethod
    def of_shape(shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> WeightView:
        with tracer.unrecorded():
            return WeightView.of(torch.empty(shape, dtype=dtype, device="meta"), read)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refuse_writes(cls, func, args, kwargs or {})
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0], args[0].read)
        result = func(*_unpacked(args), **{name: _unpacked(value) for name, value in (kwargs or {}).items()})
        return each_tensor(lambda dense: cls.of(dense, lambda: dense), result) if func.is_view else result

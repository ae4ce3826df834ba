"""Tensors that show a packed weight's values, and through which no write is lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ferrule._capture.tracer import Computed
from ferrule._torch import private

aten = torch.ops.aten


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot be changed in place; use load_state_dict, change the model before "
        "ferrule.accelerate, or name the layer in its exclude="
    )


def each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _written(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    found: list[Tensor] = []
    for value in private.written_by(func, args, kwargs):
        found += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in found if isinstance(tensor, kind)]


def refuse_writes(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _written(kind, func, args, kwargs):
        refuse_write()


class Source(Protocol):
    def values(self) -> Tensor:
        """The same tensor for as long as anything holds it."""

    def assign(self, values: Tensor) -> None: ...


def plain(value: Any) -> Any:
    return each_tensor(lambda tensor: tensor.read() if isinstance(tensor, WeightView) else tensor, value)


class WeightView(Computed):
    """Part or all of a packed weight. A write is packed at once if it `is_writable`, and else refused."""

    source: Source
    is_writable = False
    described_as = "a view of a packed weight that it has kept"
    # The source's values and this view of them. Without these it has no memory, and each use unpacks.
    unpacked: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def of(source: Source, whole: Tensor, part: Tensor, is_writable: bool) -> WeightView:
        with torch.inference_mode(False):
            view = part.as_subclass(WeightView)
        view.source, view.unpacked, view.is_writable = source, (whole, part), is_writable
        return view

    def read(self) -> Tensor:
        return self.unpacked[1] if self.unpacked else self.source.values()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:  # as in a module's `to`, with nothing to convert
            return
        if not self.is_writable:
            refuse_write()
        self.become(value)

    def become(self, values: Tensor) -> None:
        """An ordinary tensor from now on, for all who hold it."""
        is_parameter = isinstance(self, torch.nn.Parameter)
        with torch.inference_mode(False):
            new = (
                torch.nn.Parameter(plain(values), self.requires_grad)
                if is_parameter
                else plain(values).detach()
            )
        private.swap_tensors(self, new)

    def share_memory_(self) -> Tensor:
        """It has no memory of its own to move. A layer moves the packed weight, which is its buffer."""
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy()
        array.flags.writeable = False
        return array

    def apply_(self, *args: Any) -> NoReturn:
        """These three write with no call of the dispatcher."""
        refuse_write()

    map_ = map2_ = apply_  # type: ignore[assignment]

    def tolist(self) -> Any:
        return self.read().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a packed weight cannot share its memory; clone it first")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.copy_.default and args[0] is args[1]:  # as in load_state_dict
            return args[0]
        if func.namespace == "c10d" and func is not torch.ops.c10d.send.default:
            # A collective writes its first argument later, and its schema does not say so.
            each_tensor(lambda t: refuse_write() if isinstance(t, WeightView) else t, args[0])
        written = _written(WeightView, func, args, kwargs)
        if not all(view.is_writable for view in written) or (written and torch.Tag.inplace_view in func.tags):
            refuse_write()
        if func is aten.detach.default and not args[0].unpacked:
            return without_memory(WeightView, args[0].source, args[0])
        whole = args[0].source.values() if func.is_view and isinstance(args[0], WeightView) else None
        result = func(*plain(args), **{name: plain(value) for name, value in kwargs.items()})
        for view in written:
            view.source.assign(view.source.values())

        def as_view(part: Tensor) -> Tensor:
            """In inference mode, `to` and `reshape` count as views even where they copy."""
            if whole is None or private.storage_of(part) != private.storage_of(whole):
                return part
            return WeightView.of(args[0].source, whole, part, args[0].is_writable)

        return result if whole is None else each_tensor(as_view, result)


def without_memory(kind: type[WeightView], source: Source, like: Tensor) -> Any:
    with torch.inference_mode(False):
        view = private.tensor_without_data(kind, like)
    view.source = source
    return view

"""The writes that a tensor's version does not show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ferrule._torch import private
from ferrule._torch.signature import tensors

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


def uncounted_writes(
    function: Any, name: str, given: Sequence[Tensor], args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """Of a norm's running statistics, and of inference tensors, which PyTorch writes before it refuses to."""
    if name in ("batch_norm", "instance_norm") and (kwargs.get("training") or kwargs.get("use_input_stats")):
        return tensors([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")])
    if name == "__set__":  # such as of `data`
        return tensors(args[:1])
    if not any(tensor.is_inference() for tensor in given):
        return []
    if type(function) is private.OpOverload:
        written = tensors(private.written_by(function, args, kwargs))
    else:
        in_place = (
            name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        )
        written = tensors(args[:1] if in_place else kwargs.get("out"))
    return [tensor for tensor in written if tensor.is_inference()]

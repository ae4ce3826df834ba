"""The writes that a tensor's version does not show."""

from __future__ import annotations

import inspect
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ferrule._torch import private
from ferrule._torch.signature import tensors

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


_STATISTICS = ("running_mean", "running_var")


def _moved_statistics(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """No schema says that these are written."""
    name = name.partition(".")[0]
    if "batch_norm" not in name and "instance_norm" not in name:
        return []
    if type(function) is types.FunctionType:
        forms = [list(inspect.signature(function).parameters)]
    else:
        forms = private.parameter_names(f"aten::{name}")
    for names in forms:
        given = dict(zip(names, args, strict=False)) | kwargs
        is_training = given.get(
            "training", given.get("use_input_stats", "no_training" not in name and "training" not in names)
        )
        if is_training and (found := tensors([given.get(each) for each in _STATISTICS])):
            return found
    return []


def uncounted_writes(
    function: Any, name: str, given: Sequence[Tensor], args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """Of a norm's running statistics, and of inference tensors, which PyTorch writes before it refuses to."""
    if statistics := _moved_statistics(function, name, args, kwargs):
        return statistics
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

"""Tensors that name a kernel's state."""

from __future__ import annotations

import weakref
from typing import NoReturn, cast

import torch

from ferrule._runtime.abi import lib


def _refuse_copy(*_: object) -> NoReturn:
    raise TypeError("a handle's state cannot be copied or saved; give the copy a new_handle()")


def new_handle() -> torch.Tensor:
    """For an argument whose pattern is `handle`. The state that a kernel keeps behind it dies with it."""
    if torch.compiler.is_dynamo_compiling():
        return cast(torch.Tensor, torch.compiler.disable(new_handle)())
    number = lib.fr_handle_new()
    if not number:
        raise MemoryError("no handle could be made")
    # One that is made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        handle = torch.tensor(number, dtype=torch.int64, device="cpu")
    weakref.finalize(handle.untyped_storage(), lib.fr_handle_free, number)
    for way in ("__deepcopy__", "__reduce_ex__"):
        setattr(handle, way, _refuse_copy)
    return handle

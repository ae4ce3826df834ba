"""Runs a case with an input against a page that cannot be read. That shows a stray read whose value is lost,
as
NaN is in fmaxf."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import laid_out
from ferrule._check.progress import Progress
from ferrule._torch.signature import map_tensors, tensors

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_FENCE = 16 * mmap.PAGESIZE


def _fenced(dense: Tensor, at_end: bool) -> Tensor:
    if dense.numel() == 0:
        return dense
    room = -(-dense.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, room + 2 * _FENCE), dtype=torch.uint8)
    for start in (0, _FENCE + room):
        if _libc.mprotect(whole.data_ptr() + start, _FENCE, 0):
            raise OSError(ctypes.get_errno(), "cannot make a guard page")
    first = _FENCE + (room - dense.nbytes) * at_end
    return (
        whole[first : first + dense.nbytes]
        .view(dense.dtype)
        .as_strided(dense.shape, dense.stride())
        .copy_(dense)
    )


def run(examination: Examination, at_end: bool, progress: Progress, tiers: Sequence[str]) -> None:
    """A fault ends the process, so each run first says what that would mean. Under AddressSanitizer the
    other inputs
    are watched too, since each is an allocation of its own size."""
    params = examination.signature.arguments
    dense = [
        map_tensors(lambda t, p=param: laid_out(t, p), value)
        for param, value in zip(params, examination.inputs.restore(), strict=True)
    ]
    for index, param in enumerate(params):
        if param.is_out or not tensors(dense[index]):
            continue
        for tier in tiers:
            values = [
                map_tensors(torch.clone, v) if p.written else v for p, v in zip(params, dense, strict=True)
            ]
            values[index] = map_tensors(lambda t: _fenced(t, at_end), dense[index])
            side = "past the end" if at_end else "before the start"
            progress.at(tier=tier, if_crash=f"read out of bounds: it reads {side} of {param.name}")
            examination.target.select(tier)
            with contextlib.suppress(Refused):
                examination.guarded_call(values)
    progress.at()

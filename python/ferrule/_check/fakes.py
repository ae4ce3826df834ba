"""Holds the fake kernel's sizes, dtypes and strides against the real one's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ferrule._check.examine import Examination
from ferrule._torch import private
from ferrule._torch.fake import untraceable
from ferrule._torch.signature import map_tensors, tensors


def _geometry(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} with strides {list(value.stride())}"


def _same_geometry(real: Any, fake: Any) -> bool:
    if not isinstance(real, torch.Tensor) or not isinstance(fake, torch.Tensor):
        return not tensors([real, fake]) and (private.hint(fake) is None or real == fake)
    if real.dtype != fake.dtype or real.ndim != fake.ndim:
        return False
    pairs = list(zip(real.shape, fake.shape, strict=True))
    pairs += [
        (a, b)
        for n, a, b in zip(real.shape, real.stride(), fake.stride(), strict=True)
        if n > 1 and real.numel()
    ]
    return all(private.hint(b) in (None, a) for a, b in pairs)


def findings(examination: Examination) -> Iterator[str]:
    if untraceable(examination.definition):
        return
    real = examination.outputs(examination.call, examination.inputs.restore())
    try:
        with private.fake_tensor_mode() as mode:
            fake = examination.outputs(
                examination.call_here,
                [map_tensors(mode.from_tensor, value) for value in examination.inputs.values],
            )
    except Exception as error:
        yield f"fake differs from real: the fake raised {error!r}"
        return
    if len(real) != len(fake):
        yield f"fake differs from real: it has {len(fake)} results, and the kernel {len(real)}"
    for (name, a), (_, b) in zip(real, fake, strict=False):
        if not _same_geometry(a, b):
            yield (
                f"fake differs from real: {name} is {_geometry(b)} in the fake, and {_geometry(a)} from "
                "the kernel"
            )

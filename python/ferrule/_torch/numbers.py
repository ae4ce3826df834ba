"""Python numbers in the place of tensors, for the arguments that an entry lists under `numbers`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ferrule._torch.definition import Definition
from ferrule._torch.signature import tensors

# For each kind of number, one that promotes as it does.
_STAND_INS: dict[type, Any] = {
    **dict.fromkeys((bool, torch.SymBool), True),
    **dict.fromkeys((int, torch.SymInt), 1),
    **dict.fromkeys((float, torch.SymFloat), 1.0),
    complex: 1j,
}
_KINDS = tuple(_STAND_INS)


def _promoted(given: list[torch.Tensor], numbers: list[Any]) -> torch.dtype:
    """As PyTorch ranks them: tensors with dimensions, then those with none, then numbers."""
    groups = {(1,): [t.dtype for t in given if t.ndim], (): [t.dtype for t in given if not t.ndim]}
    operands: list[Any] = [
        torch.empty(sizes, dtype=functools.reduce(torch.promote_types, dtypes), device="meta")
        for sizes, dtypes in groups.items()
        if dtypes
    ]
    operands += [next(_STAND_INS[kind] for kind in _KINDS if isinstance(n, kind)) for n in numbers]
    dtype = torch.result_type(operands[0], operands[0])
    for operand in operands[1:]:
        dtype = torch.result_type(torch.empty(1, dtype=dtype, device="meta"), operand)
    return dtype


def as_tensors(
    definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Each number becomes a 0-dim tensor of the promoted dtype. With none, these are the same objects."""
    if not any(isinstance(value, _KINDS) for value in (*args, *kwargs.values())):
        return args, kwargs
    names = [p.name for p in definition.signature.arguments][: len(args)]
    given = dict(zip(names, args, strict=False)) | kwargs
    listed = {name: given[name] for name in definition.numbers if name in given}
    numbers: dict[str, Any] = {name: value for name, value in listed.items() if isinstance(value, _KINDS)}
    if not numbers or len(names) < len(args):
        return args, kwargs
    dtype = _promoted(tensors([*listed.values()]), [*numbers.values()])
    device = next((t.device for t in tensors([*given.values()])), None)
    made = {name: torch.scalar_tensor(value, dtype=dtype, device=device) for name, value in numbers.items()}
    return (
        tuple(map(made.get, names, args)),
        {name: made.get(name, value) for name, value in kwargs.items()},
    )

"""The fake kernel of every declared operator."""

from __future__ import annotations

from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.signature import tensors


def resize_out(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return out if out.shape == result.shape else out.resize_(result.shape)


def untraceable(definition: Definition) -> list[str]:
    """The results and outs that only the kernel knows."""
    signature = definition.signature
    unknown = [p.name for p in signature.results if not p.described and not p.returns_argument]
    if not any(definition.native.steps):
        unknown += [p.name for p in signature.arguments if p.is_out]
    return [] if definition.fake else unknown


def _results(definition: Definition, values: list[Any]) -> list[Any]:
    signature = definition.signature
    if definition.fake:
        return signature.unpack(definition.call(definition.fake, values))
    unknown = untraceable(definition)
    if unknown:
        raise RuntimeError(
            f"{signature.label}: cannot be traced, since only its kernel knows what `{unknown[0]}` will be. "
            "In the manifest, describe its tensors under `tensors:`, or add `fake: fakes.py:function`."
        )
    described = (
        definition.describe(signature.device(values), *definition.inputs(values))
        if definition.describe
        else ()
    )
    if definition.native.flags & abi.DATA_DEPENDENT:
        private.forget_sizes_not_in(tensors(described))
    each = iter(described)
    return [next(each) if p.described else values[p.argument] for p in signature.results]


def fake_call(definition: Definition, values: list[Any]) -> Any:
    signature = definition.signature
    if definition.has_contract:
        check_shapes(definition.native, signature.arguments, values)
    results = _results(definition, values)
    for i, param in enumerate(signature.results):
        if param.described and param.returns_argument:
            results[i] = resize_out(values[param.argument], results[i])
    return signature.pack(results)

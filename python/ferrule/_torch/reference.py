"""Runs an operator's reference as its kernel, under the same checks and hooks as a C kernel."""

from __future__ import annotations

from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import encoding, hooks
from ferrule._torch.definition import Definition
from ferrule._torch.fake import resize_out
from ferrule._torch.signature import apart_from, storages, tensors


def conform(definition: Definition, values: list[Any], results: list[Any]) -> list[Any]:
    """Gives the reference's results the dtypes and strides that the fake kernel promised."""
    signature = definition.signature
    if not definition.describe or definition.native.flags & abi.DATA_DEPENDENT:
        return results
    promised = iter(definition.describe(torch.device("meta"), *definition.inputs(values)))

    def fitted(name: str, got: Any, wanted: Any) -> Any:
        if isinstance(wanted, list) and isinstance(got, list | tuple) and len(got) == len(wanted):
            return [fitted(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(got, wanted, strict=True))]
        if wanted is None:
            return None
        if not (
            isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor) and got.shape == wanted.shape
        ):
            expected = f"{len(wanted)} tensors" if isinstance(wanted, list) else f"sizes {list(wanted.shape)}"
            found: Any = list(got.shape) if isinstance(got, torch.Tensor) else type(got).__name__
            found = len(got) if isinstance(got, list | tuple) else found
            raise RuntimeError(
                f"{signature.label}: the contract gives {name} {expected}, but the reference returned {found}"
            )
        if got.dtype == wanted.dtype and got.stride() == wanted.stride():
            return got
        return torch.empty_strided(
            wanted.shape, wanted.stride(), dtype=wanted.dtype, device=got.device
        ).copy_(got)

    pairs = zip(signature.results, results, strict=True)
    return [fitted(p.name, result, next(promised)) if p.described else result for p, result in pairs]


def _check(definition: Definition, values: list[Any]) -> None:
    call, given = (definition.native, definition.signature.arguments, values), tensors(values)
    if all(tensor.is_cpu for tensor in given):
        encoding.check_call(*call)
        return
    encoding.check_shapes(*call)
    # While a graph is captured, elements have no values yet. PyTorch's own kernels still guard their reads.
    if definition.checks_elements and not (
        any(t.is_cuda for t in given) and torch.cuda.is_current_stream_capturing()
    ):
        encoding.check_elements(*call)


def call_unchecked(definition: Definition, values: list[Any]) -> list[Any]:
    signature = definition.signature
    assert definition.reference
    pairs = list(zip(signature.arguments, values, strict=True))
    written = storages([value for param, value in pairs if param.written])
    inputs = [value if param.written else apart_from(written, value) for param, value in pairs]
    returned = definition.call(definition.reference, inputs)
    if all(param.returns_argument and not param.described for param in signature.results):
        return [values[param.argument] for param in signature.results]
    results = conform(definition, values, signature.fresh(signature.unpack(returned), values))
    for i, param in enumerate(signature.results):
        if param.returns_argument:
            out = values[param.argument]
            results[i] = resize_out(out, results[i]).copy_(results[i]) if param.described else out
    return results


def _run(definition: Definition, values: list[Any]) -> list[Any]:
    if definition.has_contract:
        _check(definition, values)
    return call_unchecked(definition, values)


def reference_call(definition: Definition, values: list[Any]) -> Any:
    return definition.signature.pack(hooks.run_hooked(definition, values, lambda: _run(definition, values)))

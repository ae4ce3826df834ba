"""What a call of a declared operator becomes in a graph for ONNX: a custom node, or its reference."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ferrule._build.paths import COPY
from ferrule._runtime import nodes
from ferrule._runtime.nodes import Input
from ferrule._runtime.operators import Param
from ferrule._torch import encoding, registry
from ferrule._torch import private as torch_private
from ferrule._torch.definition import Definition, LazyFunction
from ferrule._torch.fake import fake_call, resize_out
from ferrule._torch.reference import call_unchecked
from ferrule._torch.signature import map_tensors, tensors
from ferrule.onnx import private


@dataclass
class _Site:
    """A node, less its inputs."""

    definition: Definition
    constants: list[Any] = field(default_factory=list)  # PyTorch's values, with Inputs
    text: str = ""
    sizes: list[int] = field(default_factory=list)  # the inputs that stand for symbolic integers
    generators: list[int] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # with True for each tensor
    dtypes: list[torch.dtype] = field(default_factory=list)


_sites: list[_Site] = []


def _fake(number: int, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    site = _sites[number]
    signature = site.definition.signature
    known = (
        dict(enumerate(inputs)) | dict(zip(site.sizes, sizes, strict=True)) | dict.fromkeys(site.generators)
    )
    values = nodes.map_inputs(known.get, site.constants)
    results = signature.unpack(fake_call(site.definition, values))
    results = [
        None if p.returns_argument else value for p, value in zip(signature.results, results, strict=True)
    ]
    written = tensors([value for p, value in zip(signature.arguments, values, strict=True) if p.written])
    outputs = [*map(torch.empty_like, written), *tensors(results)]
    site.results, site.dtypes = map_tensors(lambda _: True, results), [t.dtype for t in outputs]
    return outputs


def _translate(number: int, inputs: Sequence[Any], sizes: Sequence[Any]) -> Any:
    site = _sites[number]
    domain, _, name = site.definition.name.partition("::")
    return private.add_node(domain, name, inputs, site.dtypes, arguments=site.text)


_library = torch_private.lasting_library(f"_ferrule{COPY}_onnx_nodes", "FRAGMENT")
_node = torch_private.defined_operator(
    f"{_library.ns}::{_library.define('node(int site, Tensor[] inputs, SymInt[] sizes) -> Tensor[]')}"
)
torch.library.register_fake(_node, _fake, lib=_library)

TRANSLATIONS_V1 = {_node: _translate}


def _as_node(definition: Definition, values: list[Any]) -> list[Any]:
    signature, site = definition.signature, _Site(definition)
    inputs: list[torch.Tensor] = []
    sizes: list[torch.SymInt] = []

    def constant(param: Param, value: Any) -> Any:
        subject = f"{signature.label}: {param.name}"
        if isinstance(value, list | tuple):
            return [constant(param, item) for item in value]
        if isinstance(value, torch.SymFloat | torch.SymBool) or (param.code == "G" and value is not None):
            wanted = "None" if param.code == "G" else "a constant"
            raise RuntimeError(f"{subject} must be {wanted} in a graph for ONNX, got {value}")
        if param.code == "G":
            site.generators.append(len(inputs))
            value = torch.rand(4, dtype=torch.float32)  # 16 bytes that the session draws for each run
        elif isinstance(value, torch.SymInt):
            site.sizes.append(len(inputs))
            sizes.append(value)
            value = torch.ops.aten.full([], value, dtype=torch.int64)
        elif not isinstance(value, torch.Tensor):
            return value
        if value.is_complex():
            raise RuntimeError(f"{subject} is complex, which ONNX Runtime has no tensors for")
        inputs.append(value)
        return Input(len(inputs) - 1)

    site.constants = [*map(constant, signature.arguments, values)]
    site.text = nodes.arguments_text(signature.label, signature.arguments, encoding.plain(site.constants))
    _sites.append(site)
    outputs = iter(_node(len(_sites) - 1, inputs, sizes))
    if any(dtype.is_complex for dtype in site.dtypes):
        raise RuntimeError(f"{signature.label}: a result is complex, which ONNX Runtime has no tensors for")
    for written in tensors(
        [value for p, value in zip(signature.arguments, values, strict=True) if p.written]
    ):
        written.copy_(next(outputs))

    def filled(result: Any) -> Any:
        return [*map(filled, result)] if isinstance(result, list | tuple) else result and next(outputs)

    pairs = zip(signature.results, site.results, strict=True)
    return [values[p.argument] if p.returns_argument else filled(result) for p, result in pairs]


def _as_reference(definition: Definition, values: list[Any]) -> list[Any]:
    label, function = definition.signature.label, definition.reference
    function = function.load() if isinstance(function, LazyFunction) else function
    filename = getattr(getattr(function, "__code__", None), "co_filename", None)
    try:
        with private.branches_on_sizes(filename) as conditions:
            results = call_unchecked(definition, values)
    except Exception as error:
        raise RuntimeError(f"{label}: its reference cannot be exported: {error}") from error
    if conditions:
        raise RuntimeError(
            f"{label}: its reference holds only for some of the dynamic sizes, where {conditions[0]}. "
            'Make those sizes static, or export with operators="custom".'
        )
    return results


def _call(definition: Definition, operators: str, /, *args: Any, **kwargs: Any) -> Any:
    signature = definition.signature
    values = signature.bind(args, kwargs)
    if definition.base:
        base = registry.operator_named(definition.base).definition
        given, keywords = base.signature.split(definition.inputs(values))
        results = signature.unpack(_call(base, operators, *given, **keywords))
        outs = itertools.starmap(resize_out, zip(values[-len(results) :], results, strict=True))
        return signature.pack([*map(torch.Tensor.copy_, outs, results)])
    obstacle = nodes.obstacle(definition.native, signature.arguments, signature.results)
    if definition.is_overridden:
        raise RuntimeError(
            f"{signature.label} cannot be exported, since someone has replaced one of its kernels"
        )
    if operators == "custom" and not obstacle:
        if definition.native.abi_version < 3:
            raise RuntimeError(f"{signature.label} was built by Ferrule 0.2.0 or earlier; build it again")
        return signature.pack(_as_node(definition, values))
    if not definition.reference or (
        operators == "custom" and definition.backends and "CPU" in definition.backends
    ):
        reason = obstacle if operators == "custom" else "it has no reference"
        raise RuntimeError(f"{signature.label} cannot be exported to ONNX, since {reason}")
    return signature.pack(_as_reference(definition, values))


def replacement_v1(name: str, operators: str) -> Callable[..., Any] | None:
    """For "ns::op.overload", if it is of this copy of Ferrule. Other releases call this too."""
    op = registry.defined_operator(name)
    return (
        functools.partial(_call, op.definition, operators) if op and not name.startswith("aten::") else None
    )

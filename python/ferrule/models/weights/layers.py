"""Linear and embedding layers with packed weights. Each is the original module, with its class changed."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ferrule._torch.builtin import ops
from ferrule.models.method import own_method
from ferrule.models.weights.deferred import is_rounded
from ferrule.models.weights.packed import Packable, PackedModule, PackedWeight, is_plain_parameter

_OWN = {kind: own_method(kind, "forward") for kind in (nn.Linear, Conv1D, nn.Embedding)}


def is_patched(kind: Any) -> bool:
    return kind.forward is not _OWN[kind]


@functools.cache
def derived_class(*bases: type) -> type:
    original = next(base for base in bases if base.__module__.partition(".")[0] != "ferrule")
    return type(original.__name__, bases, {"ferrule_derived": True, "__module__": original.__module__})


def is_derived(kind: type) -> bool:
    return "ferrule_derived" in vars(kind)


class Packed(PackedModule):
    packed: Tensor
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the original weight
    format: str
    input_scales: Tensor | None
    input_order: Tensor | None
    transposed = False

    def packed_weight(self, name: str = "weight") -> PackedWeight:
        scales, order = self.input_scales, self.input_order
        return PackedWeight(
            self.packed, self.format, scales, self.outputs, self.inputs, self.dtype, self.transposed, order
        )

    def hold(self, name: str, weight: PackedWeight) -> None:
        vars(self).update(
            outputs=weight.outputs, inputs=weight.inputs, dtype=weight.dtype, format=weight.format
        )
        self.register_buffer("packed", weight.data, persistent=False)
        self.register_buffer("input_scales", weight.input_scales, persistent=False)
        self.register_buffer("input_order", weight.input_order, persistent=False)


class _Projection(Packed):
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        kind = Conv1D if self.transposed else nn.Linear
        if is_patched(kind) or not self.runs_packed("weight"):
            return kind.forward(self, input)  # type: ignore[arg-type]
        if self.packed.dtype == torch.uint8:
            if self.input_order is not None:
                input = ops.take_along_rows(input, self.input_order.expand(input.shape))
            return ops.quantized_linear(
                input, self.packed, self.outputs, self.format, self.input_scales, self.bias
            )
        return ops.linear(input, self.packed, self.outputs, self.bias)


class PackedLinear(_Projection, nn.Linear):
    pass


class PackedConv1D(_Projection, Conv1D):
    transposed = True


class PackedEmbedding(Packed, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if is_patched(nn.Embedding) or self.max_norm is not None or not self.runs_packed("weight"):
            return nn.Embedding.forward(self, input)
        return self.packed_weight().rows(input)


_PACKED: dict[type, type[Packed]] = {
    nn.Linear: PackedLinear,
    Conv1D: PackedConv1D,
    nn.Embedding: PackedEmbedding,
}


def _packed_class(module: nn.Module) -> type | None:
    """An embedding's subclass keeps its own `forward`, if that looks its rows up through `super`."""
    kind: Any = type(module)
    if kind in _PACKED:
        return None if is_patched(kind) else _PACKED[kind]
    if kind.__bases__ != (nn.Embedding,) or is_patched(nn.Embedding):
        return None
    return (
        derived_class(kind, PackedEmbedding)
        if "super" in getattr(getattr(kind.forward, "__code__", None), "co_names", ())
        else None
    )


def _can_pack(module: nn.Module, name: str, weight: Tensor) -> bool:
    return (
        name == "weight"
        and _packed_class(module) is not None
        and "forward" not in vars(module)
        and getattr(module, "max_norm", None) is None
        and is_plain_parameter(weight)
    )


def owners_of_parameters(modules: Iterable[nn.Module]) -> list[list[tuple[nn.Module, str]]]:
    owners: dict[int, list[tuple[nn.Module, str]]] = collections.defaultdict(list)
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append((module, name))
    return [*owners.values()]


def packable_layers(modules: Iterable[nn.Module], tokens: Collection[nn.Module]) -> list[Packable]:
    """A tied weight is packed once, or not at all. An embedding that no linear layer shares gains nothing
    from packing but a smaller dtype, so of those only `tokens` is packed."""
    found = []
    for places in owners_of_parameters(modules):
        weight, layers = getattr(*places[0]), [module for module, _ in places]
        transposed = {type(layer) is Conv1D for layer in layers}
        gains = is_rounded(weight) or any(not isinstance(m, nn.Embedding) or m in tokens for m in layers)
        if gains and len(transposed) == 1 and all(_can_pack(*place, weight) for place in places):
            found.append(
                Packable([(m, _packed_class(m) or type(m)) for m in layers], "weight", True in transposed)
            )
    return found

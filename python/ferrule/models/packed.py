"""A packed weight, and the module that holds some in place of parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.deferred import Deferred, Stored, stored_form, values_of
from ferrule.models.weight_view import WeightView, refuse_write

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
Format = str | torch.dtype  # a dtype names layout 1


def pack(matrices: Tensor, format: Format, input_scales: Tensor | None = None) -> Tensor:
    """Of [outputs, inputs], or a stack of those."""
    if matrices.ndim == 2:
        if isinstance(format, str):
            return ops.quantize_weight(values_of(matrices), format, input_scales)
        return ops.pack_weight(values_of(matrices), format)
    each = (
        pack(matrices[i], format, None if input_scales is None else input_scales[i])
        for i in range(len(matrices))
    )
    first = next(each)
    packed = first.expand(len(matrices), *first.shape).contiguous()
    for place, one in zip(packed[1:], each, strict=True):
        place.copy_(one)
    return packed


class PackedWeight(NamedTuple):
    """One matrix, or one for each expert."""

    data: Tensor
    format: str | None  # None for layout 1
    input_scales: Tensor | None
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the original
    transposed: bool  # the original is [inputs, outputs]
    input_order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        widths = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return torch.Size((*self.data.shape[:-3], *widths))

    def rows(self, ids: Tensor) -> Tensor:
        sizes = self.outputs, self.inputs
        if self.format:
            return ops.quantized_embedding(ids, self.data, *sizes, self.format, self.input_scales, self.dtype)
        return ops.embedding(ids, self.data, *sizes, self.dtype)

    def unpack(self) -> Tensor:
        if self.data.ndim == 4:
            scales = [None] * len(self.data) if self.input_scales is None else self.input_scales
            pairs = zip(self.data, scales, strict=True)
            return torch.stack([self._replace(data=data, input_scales=own).unpack() for data, own in pairs])
        rows = self.rows(torch.arange(self.outputs))
        rows = rows if self.input_order is None else rows[:, self.input_order.argsort()]
        return rows.T.contiguous() if self.transposed else rows

    def assign(self, weight: Tensor) -> None:
        weight = weight.detach().to(self.dtype)
        if self.format and torch.equal(weight, self.unpack()):  # rounding it again would add to the error
            return
        matrices = weight.mT if self.transposed else weight
        matrices = matrices if self.input_order is None else matrices[:, self.input_order]
        self.data.copy_(pack(matrices, self.format or self.data.dtype, self.input_scales))


class PackedModule(nn.Module):
    """Among the parameters an empty marker stands for each packed weight: that is where other code looks for
    ties."""

    def packed_names(self) -> Collection[str]:
        raise NotImplementedError

    def packed_weight(self, name: str) -> PackedWeight:
        raise NotImplementedError

    def hold(self, name: str, weight: PackedWeight) -> None:
        """Makes `packed_weight` give it."""
        raise NotImplementedError

    def view_of(self, name: str) -> Tensor:
        weight = self.packed_weight(name)
        return WeightView.of_shape(weight.shape, weight.dtype, weight.unpack)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.packed_names():
            super().__setattr__(name, value)
        elif value is not private.module_tables(self)[1][name]:  # load_state_dict assigns it the marker
            refuse_write()


class MarkedState(dict[str, Any]):
    """As the destination of `state_dict`, it keeps the markers."""


def save_weights(module: PackedModule, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if not isinstance(state, MarkedState):
        state.update({prefix + name: module.packed_weight(name).unpack() for name in module.packed_names()})


def load_weights(module: PackedModule, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in module.packed_names():
        given, errors, weight = state.get(prefix + name), rest[-1], module.packed_weight(name)
        if given is None:
            continue
        state[prefix + name] = private.module_tables(module)[1][name]
        if given.shape != weight.shape:
            errors.append(f"{prefix}{name} must be {list(weight.shape)}, got {list(given.shape)}")
        else:
            weight.assign(given)


@dataclasses.dataclass(eq=False)
class Packable:
    """A parameter that can be packed. It holds no tensor, so that each original is freed in its turn."""

    owners: Sequence[tuple[nn.Module, type]]  # each with the class that it will get
    name: str
    transposed: bool

    @property
    def module(self) -> nn.Module:
        return self.owners[0][0]

    def matrices(self) -> Tensor:
        weight: Tensor = private.module_tables(self.module)[1][self.name].detach()
        return weight.mT if self.transposed else weight

    def pack(self, format: Format, input_scales: Tensor | None = None) -> None:
        name = format if isinstance(format, str) else None
        self._replace(Stored(pack(self.matrices(), format, input_scales), name, input_scales))

    def keep(self) -> None:
        """For a weight that is rounded already. If no format holds its values, int8 comes nearest."""
        if stored := stored_form(self.matrices()):
            self._replace(stored)
        else:
            self.pack(torch.int8)

    def _replace(self, stored: Stored) -> None:
        original = self.matrices()
        outputs, inputs = original.shape[-2:]
        weight = PackedWeight(
            *stored[:3], outputs, inputs, original.dtype, self.transposed, stored.input_order
        )
        install(self.owners, self.name, weight)


def install(owners: Sequence[tuple[nn.Module, type]], name: str, weight: PackedWeight) -> None:
    """In place of each module's parameter of that name. Unpickling calls it too."""
    marker = nn.Parameter(torch.empty(0, dtype=weight.dtype), False)
    module: Any
    for module, kind in owners:
        private.module_tables(module)[1][name] = marker
        if not isinstance(module, PackedModule):
            module.__class__ = kind
            module.register_state_dict_post_hook(save_weights)
            module.register_load_state_dict_pre_hook(load_weights)
        module.hold(name, weight)


def is_plain_parameter(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Deferred) and weight.dtype in FLOATS


def packed_weights(model: nn.Module) -> list[tuple[PackedModule, PackedWeight]]:
    """A tied one is listed for each of its modules."""
    modules = [module for module in model.modules() if isinstance(module, PackedModule)]
    return [(module, module.packed_weight(name)) for module in modules for name in module.packed_names()]

"""Convolutions with packed weights. As a matrix, a weight has each tap's channels side by side."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ferrule._capture import tracer
from ferrule._capture.image_rules import for_two_axes, same_padding
from ferrule._capture.memory import has_channels_last
from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.method import own_method
from ferrule.models.weights.layers import Packed, owners_of_parameters
from ferrule.models.weights.packed import Packable, PackedWeight, is_plain_parameter

_METHODS = "forward", private.CONVOLUTION_METHOD
_OWN = {(kind, name): own_method(kind, name) for kind in (nn.Conv1d, nn.Conv2d) for name in _METHODS}


def _is_plain(layer: Any, kind: Any) -> bool:
    return (
        layer.groups == 1
        and layer.padding_mode == "zeros"
        and kind.forward is _OWN[kind, "forward"]
        and private.convolution_method(layer) is _OWN[kind, private.CONVOLUTION_METHOD]
    )


def _has_channels_last(x: Tensor) -> bool:
    with tracer.unrecorded():
        return has_channels_last(x.shape, x.stride())


class _Convolution(Packed):
    stock: Any
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    packed_kernel: tuple[int, ...]

    def packed_weight(self, name: str = "weight") -> PackedWeight:
        return super().packed_weight(name)._replace(kernel=self.packed_kernel)

    def hold(self, name: str, weight: PackedWeight) -> None:
        super().hold(name, weight)
        self.packed_kernel = weight.kernel

    def _takes(self, input: Tensor) -> bool:
        """PyTorch's code has the gradients, autocast's dtypes, and its own messages."""
        needs_gradients = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (input, self.bias)
        )
        return (
            self.runs_packed("weight")
            and _is_plain(self, self.stock)
            and not (needs_gradients or private.in_dual_level() or torch.is_autocast_enabled("cpu"))
            and input.dtype == self.dtype
            and input.ndim - len(self.packed_kernel) in (1, 2)
            and not (self.padding == "same" and set(for_two_axes(self.stride, 2, 1)) != {1})
        )

    def _windows(self) -> tuple[list[int], ...]:
        axes = len(self.packed_kernel)
        kernel, stride, dilation = (
            for_two_axes(own, axes, 1) for own in (self.packed_kernel, self.stride, self.dilation)
        )
        if self.padding == "same":
            return kernel, stride, *same_padding(kernel, dilation), dilation
        padding = for_two_axes(0 if self.padding == "valid" else self.padding, axes, 0)
        return kernel, stride, padding, padding, dilation

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return self.stock.forward(self, input)
        is_flat, is_batch = len(self.packed_kernel) == 1, input.ndim == len(self.packed_kernel) + 2
        x = input if is_batch else input[None]
        format = self.format if self.packed.dtype == torch.uint8 else None
        rest: Any = *self._windows(), "x0", [], [], self.bias, 1, format, self.input_scales
        y = ops.convolution(
            x.mT[:, None] if is_flat else x.permute(0, 2, 3, 1), self.packed, self.outputs, *rest
        )
        y = y.flatten(1, 2).mT if is_flat else y.permute(0, 3, 1, 2)
        if not _has_channels_last(x):
            y = y.clone(memory_format=torch.contiguous_format)
        elif tracer.current():  # for which only a new tensor's strides depend on its operand's
            y = y.clone()
        tracer.follow_layout(y, x)
        return y if is_batch else y[0]


class PackedConv1d(_Convolution, nn.Conv1d):
    stock = nn.Conv1d


class PackedConv2d(_Convolution, nn.Conv2d):
    stock = nn.Conv2d


_PACKED: dict[type, type] = {nn.Conv1d: PackedConv1d, nn.Conv2d: PackedConv2d}


def _can_pack(layer: nn.Module, name: str, weight: Tensor) -> bool:
    return (
        name == "weight"
        and type(layer) in _PACKED
        and "forward" not in vars(layer)
        and _is_plain(layer, type(layer))
        and is_plain_parameter(weight)
        and weight.numel() > 0
        and weight.ndim == (3 if type(layer) is nn.Conv1d else 4)
        and not _has_channels_last(weight)  # which would decide its results' strides
    )


def packable_convolutions(modules: Iterable[nn.Module]) -> list[Packable]:
    return [
        Packable([(m, _PACKED[type(m)]) for m, _ in places], "weight", False, tuple(weight.shape[2:]))
        for places in owners_of_parameters(modules)
        for weight in [getattr(*places[0])]
        if all(_can_pack(*place, weight) for place in places)
    ]

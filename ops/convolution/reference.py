"""The operators on images in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _apply(formula: str, inputs: list[Tensor]) -> Tensor:
    """By the operator itself, which has a reference of its own."""
    out = torch.empty(inputs[0].shape, dtype=torch.float32, device=inputs[0].device)
    torch.ops.ferrule.evaluate_(out, inputs, formula)
    return out


def _windows(x: Tensor, kernel: Any, stride: Any, padding: Any, end_padding: Any, dilation: Any) -> Tensor:
    """[B, H, W, C, *kernel]"""
    x = functional.pad(x, (0, 0, padding[1], end_padding[1], padding[0], end_padding[0]))
    for axis in range(2):
        x = x.unfold(1 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])[..., :: dilation[axis]]
    return x


def convolution(x: Tensor, weight: Tensor, out_channels: int, *arguments: Any) -> Tensor:
    epilogue, vectors, residuals, bias, groups, format, input_scales, dtype = arguments[5:]
    # Rows of 16 bits may meet other instructions, which sum in another order.
    windows = _windows(x.float(), *arguments[:5]).unflatten(3, (groups, -1))
    rest: Any = (
        None,
        None,
        0,
        None,
        None,
        0,
        None,
        False,
        "x0",
        [],
        "x0",
        [],
        [],
        torch.float32,
        format,
        input_scales,
    )
    products = [  # by the operator itself, which has a reference of its own
        torch.ops.ferrule.project(rows.movedim(3, -1).flatten(3), own, out_channels // groups, *rest)
        for rows, own in zip(windows.unbind(3), weight.chunk(groups), strict=True)
    ]
    sums = torch.cat(products, 3) + (0 if bias is None else bias)
    return _apply(epilogue, [sums, *vectors, *residuals]).to(dtype or x.dtype)


def depthwise_convolution(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    epilogue, vectors, bias = arguments[5:]
    sums = (_windows(_wide(x), *arguments[:5]) * weight).sum((4, 5)) + (0 if bias is None else bias)
    return _apply(epilogue, [sums, *vectors]).to(x.dtype)


def overlap_add(
    x: Tensor,
    size: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    batch, height, width, groups, taps, each = x.shape
    ends = [
        n * stride[i] + kernel_size[i] * dilation[i] + padding[i] + size[i]
        for i, n in enumerate((height, width))
    ]
    whole = x.new_zeros(batch, *ends, groups * each)
    for tap in range(taps):
        row, column = tap // kernel_size[1] * dilation[0], tap % kernel_size[1] * dilation[1]
        whole[:, row :: stride[0], column :: stride[1]][:, :height, :width] += x[..., tap, :].flatten(3)
    image = whole[:, padding[0] :, padding[1] :][:, : size[0], : size[1]]
    return (image + (0 if bias is None else bias)).to(dtype or x.dtype).contiguous()


def _over_channels(function: Any, x: Tensor) -> Tensor:
    """PyTorch takes an empty batch, but no image without channels."""
    batch, height, width, channels = x.shape
    y = function(x.permute(0, 3, 1, 2).reshape(batch * channels, 1, height, width))
    return y.reshape(batch, channels, *y.shape[2:]).permute(0, 2, 3, 1).contiguous()


def pool(
    x: Tensor, how: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Tensor:
    def pooled(planes: Tensor) -> Tensor:
        if how == "max":
            return functional.max_pool2d(planes, kernel_size, stride, padding, dilation, ceil_mode)
        return functional.avg_pool2d(planes, kernel_size, stride, padding, ceil_mode, how == "padded_mean")

    return _over_channels(pooled, _wide(x)).to(x.dtype)


def interpolate(x: Tensor, size: Any, mode: str, align_corners: bool = False) -> Tensor:
    def resized(planes: Tensor) -> Tensor:
        if mode in ("linear", "cubic"):
            return functional.interpolate(planes, size, mode=f"bi{mode}", align_corners=align_corners)
        return functional.interpolate(planes, size, mode=mode.replace("_", "-"))

    # In float64 another input may be the nearest.
    return _over_channels(resized, x.float() if mode.startswith("nearest") else _wide(x)).to(x.dtype)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    y = _wide(x).unflatten(2, (groups, x.shape[2] // groups))
    y = y - y.mean((1, 3), keepdim=True)
    y = (y * (y.square().mean((1, 3), keepdim=True) + eps).rsqrt()).flatten(2)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)

"""The operators on packed weights in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _quantize(groups: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Levels for [..., 32] and a bfloat16 scale for each group, with the kernel's order of operations."""
    finite = groups.isfinite().all(-1, keepdim=True)
    groups = groups.where(finite, 0)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    largest = torch.maximum(high, -low)
    bits = (largest.clamp(min=2.0**-100) / 128).view(torch.int32) & -0x10000
    scales = (bits + (torch.arange(8, dtype=torch.int32, device=bits.device) << 16)).view(torch.float32)
    scales = scales.where(high <= -low, -scales)
    errors = torch.zeros_like(scales)
    for value in groups.split(1, -1):
        level = value * (1 / scales)
        errors += (level - level.clamp(-128, 127).round()).square()
    restored = (largest * (1 / scales).abs()).clamp(max=128).round() * scales.abs()
    errors = errors.where(restored <= limit, torch.inf)
    best = scales.gather(-1, (errors * (scales / scales[..., :1]).square()).argmin(-1, keepdim=True))
    levels = (groups * (1 / best)).clamp(-128, 127).round().to(torch.int8)
    upper_halves = (best.where(largest > 0, 0).view(torch.int32) >> 16).where(finite, 0x7FC0)
    return levels, upper_halves.to(torch.int16)


def pack_weight(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    outputs, inputs = weight.shape
    panels, groups = -(-outputs // 16), -(-inputs // 32)
    padded = functional.pad(weight, (0, -inputs % 32, 0, -outputs % 16))
    if dtype != torch.int8:
        return padded[:, :inputs].reshape(panels, 16, inputs).mT.to(dtype or weight.dtype).contiguous()
    limit = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max)
    levels, scales = _quantize(padded.float().reshape(panels, 16, groups, 32).transpose(1, 2), limit)
    levels = levels.reshape(panels, groups, 16, 4, 8).permute(0, 1, 4, 2, 3).reshape(panels, groups, 512)
    scale_bytes = torch.cat([scales, scales >> 8], -1).to(torch.int8).reshape(panels, groups, 32)
    packed = torch.cat([levels ^ -128, scale_bytes], -1).reshape(panels, 34 * groups, 16)
    return functional.pad(packed, (0, 0, 0, -inputs % 32))


def _unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    panels, groups = packed.shape[0], -(-inputs // 32)
    if packed.dtype != torch.int8:
        return packed.mT.reshape(16 * panels, inputs)[:outputs]
    rows = packed[:, : 34 * groups].reshape(panels, groups, 544)
    levels = (rows[..., :512] ^ -128).reshape(panels, groups, 8, 16, 4).permute(0, 3, 1, 4, 2)
    scales = ((rows[..., 513::2].int() << 24) | ((rows[..., 512::2].int() & 255) << 16)).view(torch.float32)
    return (levels * scales.mT[..., None, None]).reshape(16 * panels, 32 * groups)[:outputs, :inputs]


def _apply(formula: str, inputs: list[Tensor]) -> Tensor:
    """By the operator itself, which has a reference of its own."""
    out = torch.empty(inputs[0].shape, dtype=torch.float32, device=inputs[0].device)
    torch.ops.ferrule.evaluate_(out, inputs, formula)
    return out


def project(x: Tensor, *arguments: Any) -> Tensor:
    gated, prologue, input_vectors, epilogue, output_vectors, residuals, dtype = arguments[9:16]
    rows = _apply(prologue, [x, *input_vectors]).to(_wide(x).dtype)
    products = [
        _project(rows, *arguments[i : i + 3], *arguments[16:]) for i in (0, 3, 6) if arguments[i] is not None
    ]
    products = products if gated else [torch.cat(products, -1)]
    return _apply(epilogue, [*products, *output_vectors, *residuals]).to(dtype)


def grouped_linear(
    x: Tensor,
    weights: Tensor,
    out_features: int,
    experts: Tensor,
    biases: Tensor | None = None,
    routing: Tensor | None = None,
    format: str | None = None,
    input_scales: Tensor | None = None,
) -> Tensor:
    rows = _wide(x).expand(*experts.shape, -1)
    y = rows.new_zeros(*experts.shape, out_features)
    for expert, weight in enumerate(weights):
        bias, scales = (None if each is None else each[expert] for each in (biases, input_scales))
        product = _project(rows, weight, out_features, bias, format, scales)
        y = product.where(experts[..., None] == expert, y)
    return (y if routing is None else (y * routing[..., None]).sum(1, keepdim=True)).to(x.dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (_wide(a) @ _wide(b)).to(a.dtype)


def float32_matmul(a: Tensor, b: Tensor) -> Tensor:
    return _wide(a) @ _wide(b)


def embedding(
    ids: Tensor, weight: Tensor, num_embeddings: int, embedding_dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    table = _unpack(weight, num_embeddings, embedding_dim)
    return table[ids.long().flatten()].to(dtype or table.dtype).reshape(*ids.shape, embedding_dim)


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x = _wide(x)
    return x if weight is None else x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, weight, eps).to(x.dtype)


def _rounding_to_16_bits(x: Tensor) -> Tensor:
    groups = functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    step = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / (127 * 256)
    return ((groups / step).round() * step - groups).flatten(-2)[..., : x.shape[-1]]


def _project(
    x: Tensor,
    weight: Tensor,
    outputs: int,
    bias: Tensor | None,
    format: str | None = None,
    input_scales: Tensor | None = None,
) -> Tensor:
    if weight.dtype != torch.uint8 and format not in (None, str(weight.dtype).removeprefix("torch.")):
        raise ValueError(f"a weight of {weight.dtype} cannot have the format {format}")
    if weight.dtype == torch.uint8:  # by the operator itself, which has a reference of its own
        y = torch.ops.ferrule.quantized_linear(
            x.float(), weight, outputs, format, input_scales if input_scales is None else input_scales.float()
        ).to(x.dtype)
        return y if bias is None else y + bias
    x = x if input_scales is None else x * input_scales
    if weight.dtype == torch.int8 and x.numel():
        x = x + _rounding_to_16_bits(x.detach())
    y = x @ _unpack(weight, outputs, x.shape[-1]).to(x.dtype).T
    return y if bias is None else y + bias


def linear(
    x: Tensor,
    weight: Tensor,
    out_features: int,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
) -> Tensor:
    y = _project(_norm(x, norm_weight, eps), weight, out_features, bias)
    return (y if residual is None else y + residual).to(x.dtype)


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    out_features: int,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    normed = _norm(x, norm_weight, eps)
    gate = functional.silu(_project(normed, gate_weight, out_features, gate_bias))
    return (gate * _project(normed, up_weight, out_features, up_bias)).to(x.dtype)

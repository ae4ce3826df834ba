"""The LoRA family in plain PyTorch."""

import torch
from torch import Tensor


def _products(x: Tensor, weight: Tensor, indices: Tensor) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    weight = weight.flatten(0, -3)
    if weight.shape[0] == 0:
        return x.new_zeros(x.shape[0], weight.shape[1], dtype=wide)
    return torch.einsum("tk,tnk->tn", x.to(wide), weight[indices.long().clamp(min=0)].to(wide))


def _set_rows(y: Tensor, indices: Tensor, new: Tensor) -> None:
    y.copy_(torch.where(indices[:, None] >= 0, new.to(y.dtype), y))


def _token_indices(lora_indices: Tensor, seq_len: Tensor, tokens: int) -> Tensor:
    ends = seq_len.long().clamp(max=tokens).cumsum(0)
    runs = torch.searchsorted(ends, torch.arange(tokens, device=ends.device), right=True)
    return torch.cat([lora_indices, lora_indices.new_full((1,), -1)])[runs]


def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    _set_rows(y, indices, _products(x, weight, indices) * scale)


def bgmv_expand(
    x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, slice_offset: int, slice_size: int
) -> None:
    part = y[:, slice_offset : slice_offset + slice_size]
    _set_rows(part, indices, part + _products(x, weight, indices))


def sgmv_shrink(
    x: Tensor, weight: Tensor, lora_indices: Tensor, seq_len: Tensor, y: Tensor, scale: float
) -> None:
    bgmv_shrink(x, weight, _token_indices(lora_indices, seq_len, x.shape[0]), y, scale)


def sgmv_expand(
    x: Tensor,
    weight: Tensor,
    lora_indices: Tensor,
    seq_len: Tensor,
    y: Tensor,
    slice_offset: int,
    slice_size: int,
) -> None:
    bgmv_expand(x, weight, _token_indices(lora_indices, seq_len, x.shape[0]), y, slice_offset, slice_size)


def lora_add_(
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    indices: Tensor,
    y: Tensor,
    scale: float = 1.0,
    slice_offset: int = 0,
) -> None:
    bgmv_expand(_products(x, lora_a, indices) * scale, lora_b, indices, y, slice_offset, lora_b.shape[-2])

"""The rotary family in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_slice(x: Tensor, start: int, new: Tensor) -> Tensor:
    return torch.cat([x[..., :start], new.to(x.dtype), x[..., start + new.shape[-1] :]], -1)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    *,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> tuple[Tensor, Tensor]:
    tokens, half = positions.numel(), cos_sin_cache.shape[1] // 2
    angles = _wide(cos_sin_cache[positions.flatten().long()])[:, None]
    cos, sin = angles[..., :half], -angles[..., half:] if inverse else angles[..., half:]

    def turn(x: Tensor) -> Tensor:
        x = x.flatten(positions.ndim)
        x = x.reshape(tokens, x.shape[-1] // head_size, head_size)
        part = _wide(x[..., rope_dim_offset : rope_dim_offset + 2 * half])
        a, b = (part[..., :half], part[..., half:]) if is_neox else (part[..., ::2], part[..., 1::2])
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if is_neox else -1)
        return _with_slice(x, rope_dim_offset, turned.flatten(-2))

    return turn(query), query.new_empty(tokens, 0, head_size) if key is None else turn(key)


def rotary_embedding_(
    positions: Tensor, query: Tensor, key: Tensor | None, *rest: Any, **options: Any
) -> None:
    for old, new in zip((query, key), rotary_embedding(positions, query, key, *rest, **options), strict=True):
        if old is not None:
            old.copy_(new.reshape(old.shape))


def _partial(x: Tensor, cos: Tensor, from_odd: Tensor, from_even: Tensor, span: Sequence[int]) -> Tensor:
    start, end = span
    if start == end:
        return x.clone(memory_format=torch.contiguous_format)
    even, odd = _wide(x[..., start:end:2]), _wide(x[..., start + 1 : end : 2])
    turned = [even * cos[..., ::2] + odd * from_odd, odd * cos[..., 1::2] + even * from_even]
    return _with_slice(x, start, torch.stack(turned, -1).flatten(-2))


def partial_rotary_mul(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_mode: str = "interleave",
    partial_slice: Sequence[int] = (0, 0),
) -> Tensor:
    return _partial(x, cos, -sin[..., ::2], sin[..., 1::2], partial_slice)


def partial_rotary_mul_(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> None:
    x.copy_(partial_rotary_mul(x, cos, sin, **options))


def partial_rotary_mul_backward(
    grad_output: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_mode: str = "interleave",
    partial_slice: Sequence[int] = (0, 0),
) -> Tensor:
    return _partial(grad_output, cos, sin[..., 1::2], -sin[..., ::2], partial_slice)

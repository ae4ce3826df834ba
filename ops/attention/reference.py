"""The attention family in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor


def _first_positions(query: Tensor, start_pos: int, starts: Tensor | None, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.full((query.shape[0],), start_pos, device=query.device)
    return lengths.long() + (0 if starts is None else starts) - query.shape[1]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    cross: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    batch, count, heads, width = query.shape
    row = torch.arange(key.shape[1], device=query.device)
    first = _first_positions(query, start_pos, starts, lengths)[:, None, None]
    position = first + torch.arange(count, device=query.device)[:, None]
    attends = torch.ones(batch, count, key.shape[1], dtype=torch.bool, device=query.device)
    if is_causal:
        attends = row <= position
    elif lengths is not None or (mask is None and not cross):
        attends = attends & (row < first + count)
    if window is not None:
        attends = attends & (row > position - window)
    if starts is not None:
        attends = attends & (row >= starts[:, None, None])

    # Rows that no query attends may hold anything.
    exact = torch.promote_types(query.dtype, torch.float32)
    unused = ~attends.any(1)[:, :, None, None]
    k, v = (
        t.to(exact).masked_fill(unused, 0).repeat_interleave(heads // key.shape[2], 2) for t in (key, value)
    )
    scores = torch.einsum("bshd,blhd->bhsl", query.to(exact), k) * (
        max(width, 1) ** -0.5 if scale is None else scale
    )
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    scores = scores.masked_fill(~attends[:, None], -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(exact).expand(batch, count, heads).mT[..., None]], -1)
    weights = torch.softmax(scores, -1)[..., : key.shape[1]].masked_fill(empty, 0)
    return torch.einsum("bhsl,blhd->bshd", weights, v).to(query.dtype)


def sink_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, *args: Any, **options: Any
) -> Tensor:
    return attention(query, key, value, *args, **options, sinks=sinks)


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start_pos: int,
    *args: Any,
    **options: Any,
) -> Tensor:
    first = _first_positions(query, start_pos, options.get("starts"), options.get("lengths"))
    rows = first[:, None] + torch.arange(query.shape[1], device=query.device)
    batch = torch.arange(query.shape[0], device=query.device)[:, None]
    key_cache[batch, rows] = key.to(key_cache.dtype)
    value_cache[batch, rows] = value.to(value_cache.dtype)
    return attention(query, key_cache, value_cache, start_pos, *args, **options)


def _real(operands: tuple[Tensor, ...], options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """It takes their parameters out of the options."""
    query, key, value = (
        (integers.int() - options.pop(f"{name}_zero_points")) * options.pop(f"{name}_scales")
        for integers, name in zip(operands, "qkv", strict=True)
    )
    return query, key, value


def quantized_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    return attention(*_real((query, key, value), options), *args, **options)


def paged_attention(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    block_tables: Tensor,
    sequences: Tensor,
    positions: Tensor,
    scale: float | None = None,
    *,
    sinks: Tensor | None = None,
    prompt_lengths: Tensor | None = None,
    **options: Any,
) -> Tensor:
    key, value = (
        pages[block_tables.long()[sequences.long()]].flatten(1, 2) for pages in (key_pages, value_pages)
    )
    lengths = positions.long() + 1
    return attention(
        query[:, None], key, value, 0, None, True, scale, lengths=lengths, sinks=sinks, **options
    )[:, 0]


def quantized_paged_attention(
    query: Tensor, key_pages: Tensor, value_pages: Tensor, *args: Any, **options: Any
) -> Tensor:
    return paged_attention(*_real((query, key_pages, value_pages), options), *args, **options)


def update_pages(
    value: Tensor, pages: Tensor, block_tables: Tensor, sequences: Tensor, positions: Tensor
) -> None:
    size = pages.shape[1]
    for row, sequence, position in zip(value, sequences.tolist(), positions.tolist(), strict=True):
        pages[int(block_tables[sequence, position // size]), position % size] = row


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.float()
    finite = x.isfinite().all(-1, keepdim=True)
    x = x.where(finite, 0)
    with_zero = torch.nn.functional.pad(x, (0, 1))
    low, high = with_zero.amin(-1, keepdim=True), with_zero.amax(-1, keepdim=True)
    scales = ((high.double() - low.double()) / 255).float().clamp(min=torch.finfo(torch.float32).tiny)
    zero_points = (-128 - (low / scales).round()).clamp(-128, 127)
    values = ((x / scales).round() + zero_points).clamp(-128, 127)
    return values.to(torch.int8), zero_points.to(torch.int8), scales.where(finite, torch.nan)


def update_cache(value: Tensor, cache: Tensor, start_pos: int) -> None:
    cache[:, start_pos : start_pos + value.shape[1]] = value


def update_cache_with_indices(value: Tensor, cache: Tensor, indices: Tensor) -> None:
    batch = torch.arange(value.shape[0], device=value.device)
    for step in range(value.shape[1]):
        cache[batch, indices[:, step]] = value[:, step]


def update_cross_attn_cache(value: Tensor, cache: Tensor) -> None:
    cache[:, :, : value.shape[2]] = value


def alias(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x.clone(), y.clone()

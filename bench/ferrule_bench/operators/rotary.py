"""The rotary rows."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule_bench.operators.work import DTYPES, Row, Work


def rope(
    dtype: torch.dtype, in_place: bool, tokens: int, query_heads: int, key_heads: int, size: int
) -> Work:
    angles = torch.rand(max(4096, 1000 + tokens), size // 2) * 6.28
    cache = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    query, key = (torch.randn(tokens, heads, size).to(dtype) for heads in (query_heads, key_heads))
    rotate = ferrule.ops.rotary_embedding_ if in_place else ferrule.ops.rotary_embedding

    def plain(positions: Tensor, query: Tensor, key: Tensor, cache: Tensor) -> list[Tensor] | None:
        cos, sin = cache[positions, None].chunk(2, -1)
        results = [
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            for a, b in (query.chunk(2, -1), key.chunk(2, -1))
        ]
        if not in_place:
            return results
        query.copy_(results[0])
        key.copy_(results[1])
        return None

    def few_passes(positions: Tensor, query: Tensor, key: Tensor, cache: Tensor) -> list[Tensor]:
        cos, sin = cache[positions, None].chunk(2, -1)
        results = [query, key] if in_place else [query.clone(), key.clone()]
        for a, b in (x.chunk(2, -1) for x in results):
            turned = a * sin
            a.mul_(cos).addcmul_(b, sin, value=-1)
            torch.addcmul(turned, b, cos, out=b)
        return results

    return Work(
        f"{tokens} x {query_heads}+{key_heads} x {size}",
        (torch.arange(1000, 1000 + tokens), query, key, cache),
        lambda positions, query, key, cache: rotate(positions, query, key, size, cache, True),
        {"plain": plain, "few passes": few_passes},
        plain,
        2 * (query.nbytes + key.nbytes) + cache[:tokens].nbytes,
        written=(1, 2) if in_place else (),
    )


def partial_rotary(
    tokens: int, heads: int, size: int, start: int, dtype: torch.dtype = torch.float32
) -> Work:
    x, span = torch.randn(1, tokens, heads, size).to(dtype), [start, size]
    angles = (torch.rand(1, tokens, 1, (size - start) // 2) * 6.28).repeat_interleave(2, -1).to(dtype)
    rotate = ferrule.ops.partial_rotary_mul_

    def plain(x: Tensor, cos: Tensor, sin: Tensor) -> None:
        part = x[..., start:]
        part.copy_(part * cos + torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2) * sin)

    def few_passes(x: Tensor, cos: Tensor, sin: Tensor) -> None:
        even, odd = x[..., start::2], x[..., start + 1 :: 2]
        turned = even * sin[..., 1::2]
        even.mul_(cos[..., ::2]).addcmul_(odd, sin[..., ::2], value=-1)
        torch.addcmul(turned, odd, cos[..., 1::2], out=odd)

    # A complex product is no form of this: it needs the two table entries of a pair to be equal.
    return Work(
        f"{tokens} x {heads} x {size}, from {start}",
        (x, angles.cos(), angles.sin()),
        lambda x, cos, sin: rotate(x, cos, sin, partial_slice=span),
        {"plain": plain, "few passes": few_passes},
        plain,
        2 * (x[..., start:].nbytes + angles.nbytes),
        written=(0,),
    )


ROWS = [
    *(
        Row(
            f"{name}-{kind}-{dtype}",
            target,
            partial(rope, DTYPES[dtype], name.endswith("place")),
            ((usual, 32, 8, 128), (odd, 21, 7, 88)),
        )
        for name in ("rope", "rope-in-place")
        for kind, dtype, target, usual, odd in (
            ("decode", "float32", 8, 1, 1),
            ("prefill", "float32", 2, 512, 601),
            ("prefill", "bfloat16", 5, 512, 601),
        )
    ),
    Row("partial-rotary", 3, partial_rotary, ((512, 32, 192, 128), (601, 21, 150, 96))),
]

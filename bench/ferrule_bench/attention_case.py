"""One attention problem, in each form that a contender may want."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ferrule
from ferrule_bench.timing import ROTATED_BYTES

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.int8}


class Unsuited(Exception):
    """A contender has no form for this case."""


class Contender(NamedTuple):
    """A call for each copy of the cache. `result` turns what a call returns into [B, S, H, D]."""

    calls: list[Callable[[], Any]]
    result: Callable[[Any], Tensor] = lambda out: out


@dataclass
class Case:
    heads: tuple[int, int, int]  # of queries, of keys, and their width
    context: int
    layout: str  # BHSD or BSHD
    queries: int = 1
    batch: int = 1

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        heads, kv_heads, width = self.heads
        # Sharper than unit scores, so that a wrong result cannot hide in an average near zero.
        self.query = 2 * torch.randn(self.batch, self.queries, heads, width, generator=generator)
        self.key, self.value = (
            self.lay_out(torch.randn(self.batch, self.context, kv_heads, width, generator=generator))
            for _ in "kv"
        )
        self.start = self.context - self.queries
        self.caches = functools.cache(self._caches)

    def lay_out(self, tensor: Tensor) -> Tensor:
        """Always indexed as [B, S, H, D]."""
        return (
            tensor.transpose(1, 2).contiguous().transpose(1, 2)
            if self.layout == "BHSD"
            else tensor.contiguous()
        )

    def cache_bytes(self, dtype: str) -> int:
        return (
            2
            * self.key.numel()
            // self.heads[2]
            * (self.heads[2] * DTYPES[dtype].itemsize + 5 * (dtype == "int8"))
        )

    def operations(self) -> int:
        return (
            4
            * self.batch
            * self.heads[0]
            * self.heads[2]
            * (self.queries * self.start + self.queries * (self.queries + 1) // 2)
        )

    def rotated(self, dtype: str, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Enough copies that none is in the processor's cache when its turn comes. Prefill needs just one."""
        count = 1 if self.start == 0 else math.ceil(ROTATED_BYTES / self.cache_bytes(dtype))
        return [tensors, *(tuple(t.clone() for t in tensors) for _ in range(count - 1))]

    def _caches(self, dtype: str) -> list[tuple[Tensor, ...]]:
        """Key and value; for int8, each followed by its zero points and scales."""
        if dtype != "int8":
            return self.rotated(dtype, self.key.to(DTYPES[dtype]), self.value.to(DTYPES[dtype]))
        return self.rotated(
            dtype,
            *(
                self.lay_out(part)
                for t in (self.key, self.value)
                for part in ferrule.ops.quantize_per_token(t)
            ),
        )

    def mask(self) -> Tensor:
        return torch.arange(self.context) <= self.start + torch.arange(self.queries)[:, None]

    def expected(self) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in (self.query, self.key, self.value))
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, self.mask(), enable_gqa=True
        ).transpose(1, 2)

    def __str__(self) -> str:
        return (
            f"{'/'.join(map(str, self.heads))} {self.layout} B={self.batch} S={self.queries} L={self.context}"
        )

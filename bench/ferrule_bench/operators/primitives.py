"""The rows of the compiler's primitives."""

from __future__ import annotations

import importlib
from functools import partial

import torch
from torch import Tensor

import ferrule
from ferrule_bench.operators.work import Row, Work

# Estimates of the vector instructions a value needs: ten Philox rounds, then a logarithm, root and cosine.
# Each takes the place of a multiply-add, which is two operations.
_INSTRUCTIONS = {"rand": 80, "randn": 120}


def _softmax(rows: int, length: int) -> Work:
    x, statistics = torch.randn(rows, length), ferrule.ops.prepare_softmax_online

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        peak = x.amax(-1, keepdim=True)
        return peak, (x - peak).exp_().sum(-1, keepdim=True)

    return Work(f"{rows} x {length}", (x,), lambda x: statistics(x, -1), {"plain": plain}, plain, x.nbytes)


def _random(mode: str, count: int) -> Work:
    draw, theirs = ferrule.ops.random, getattr(torch, mode)

    def plain(seed: Tensor) -> Tensor:
        return theirs(count)

    return Work(
        str(count),
        (torch.tensor(42),),
        lambda seed: draw([count], seed, mode),
        {"plain": plain},
        plain,
        4 * count,
        2 * _INSTRUCTIONS[mode] * count,
        summary=lambda values: [values[::16].sort().values],  # the streams differ, the distributions do not
        tolerance=2e-2,
    )


def _max_pool(layout: torch.memory_format, *shape: int) -> Work:
    importlib.import_module("torch._inductor.inductor_prims")
    x, pool = torch.randn(shape).contiguous(memory_format=layout), ferrule.ops.max_pool2d_with_offsets
    kernel, *geometry = [3, 3], [2, 2], [1, 1], [1, 1]

    def with_indices(values: Tensor, where: Tensor) -> list[Tensor]:
        if where.dtype == torch.int8:
            where = ferrule.ops.max_pool2d_offsets_to_indices(where, kernel, list(shape[2:]), *geometry)
        return [values, where]

    return Work(
        " x ".join(map(str, shape)),
        (x,),
        lambda x: pool(x, kernel, *geometry, False),
        {"with indices": lambda x: torch.nn.functional.max_pool2d_with_indices(x, (3, 3), (2, 2), (1, 1))},
        lambda x: torch.ops.prims._low_memory_max_pool_with_offsets(x, kernel, *geometry, False),
        x.nbytes + 5 * x[..., ::2, ::2].numel(),
        summary=with_indices,
        tolerance=0,
    )


def _fma(rows: int, columns: int) -> Work:
    a, b, c = (torch.randn(rows, columns) for _ in range(3))
    return Work(
        f"{rows} x {columns}",
        (a, b, c),
        ferrule.ops.fma,
        {"addcmul": lambda a, b, c: torch.addcmul(c, a, b)},
        lambda a, b, c: a * b + c,
        4 * a.nbytes,
    )


def _transpose(rows: int, columns: int) -> Work:
    x, force = torch.randn(rows, columns), ferrule.ops.force_stride_order

    def plain(x: Tensor) -> Tensor:
        return x.T.contiguous().T

    return Work(
        f"{rows} x {columns}",
        (x,),
        lambda x: force(x, [1, rows]),
        {"contiguous": plain, "copy": lambda x: torch.empty_strided(x.shape, (1, rows)).copy_(x)},
        plain,
        2 * x.nbytes,
        summary=lambda y: [y, torch.tensor(y.stride())],
        tolerance=0,
    )


def _index_put(count: int, rows: int, columns: int) -> Work:
    values, put = torch.randn(count, columns), ferrule.ops.index_put_

    def plain(x: Tensor, indices: Tensor, values: Tensor) -> None:
        x.index_put_((indices,), values)

    return Work(
        f"{count} rows of {rows} x {columns}",
        (torch.randn(rows, columns), torch.randperm(rows)[:count], values),
        lambda x, indices, values: put(x, [indices], values),
        {"index_put_": plain, "index_copy_": lambda x, indices, values: x.index_copy_(0, indices, values)},
        plain,
        2 * values.nbytes,
        written=(0,),
        tolerance=0,
    )


_IMAGES = ((8, 64, 112, 112), (5, 43, 101, 117))

# The odd shapes of the last three rows are just over 64K elements, where their target starts.
ROWS = [
    Row("softmax-statistics", 5, _softmax, ((64, 32000), (37, 50257))),
    *(
        Row(f"random-{mode}", 2.5, partial(_random, mode), ((1 << 22,), (3_000_017,)))
        for mode in _INSTRUCTIONS
    ),
    Row("max-pool-contiguous", 12, partial(_max_pool, torch.contiguous_format), _IMAGES),
    Row("max-pool-channels-last", 2, partial(_max_pool, torch.channels_last), _IMAGES),
    Row("fma", 1, _fma, ((4096, 1024), (259, 257))),
    Row("force-stride-order", 1, _transpose, ((4096, 1024), (259, 257))),
    Row("index-put", 1, _index_put, ((512, 4096, 1024), (131, 1021, 509))),
]

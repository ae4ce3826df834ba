"""Paged attention against the contiguous kernel, on the same rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule import ops
from ferrule_bench.timing import ROTATED_BYTES, interleaved, print_table

_PAGE = 128
# Sequences, queries, context, and the heads: of queries, of keys, and their width.
_WORK = [
    (16, 1, 512, (32, 8, 64)),
    (16, 1, 512, (9, 3, 64)),
    (1, 1, 4096, (32, 8, 128)),
    (4, 4, 2048, (32, 8, 64)),
    (1, 512, 2048, (32, 8, 64)),
]


def _call(op: Any, operands: list[list[Tensor]], *args: Any) -> Callable[[], Tensor]:
    """Each operand is its values, and for int8 its zero points and scales."""
    names = [f"{name}_{kind}" for name in "qkv" for kind in ("zero_points", "scales")]
    named = dict(zip(names, [part for parts in operands for part in parts[1:]], strict=False))
    query, key, value = (parts[0] for parts in operands)
    return lambda: op(query, key, value, *args, **named)


def _calls(work: Any, dtype: torch.dtype) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    batch, count, length, (heads, kv_heads, width) = work
    is_int8, order = dtype == torch.int8, torch.randperm(batch * length // _PAGE)
    query, caches = torch.randn(batch, count, heads, width), torch.randn(2, batch, kv_heads, length, width)
    queries = list(ops.quantize_per_token(query)) if is_int8 else [query]
    halves = [list(ops.quantize_per_token(half)) if is_int8 else [half.to(dtype)] for half in caches]
    whole = [[part.transpose(1, 2) for part in parts] for parts in halves]
    paged = [
        [
            part.unflatten(2, (-1, _PAGE)).transpose(1, 2).flatten(0, 1)[order].contiguous().transpose(1, 2)
            for part in parts
        ]
        for parts in halves
    ]
    places = (
        order.argsort().view(batch, -1),
        torch.arange(batch).repeat_interleave(count),
        torch.arange(length - count, length).repeat(batch),
    )
    return (
        _call(
            ops.quantized_attention if is_int8 else ops.attention,
            [queries, *whole],
            length - count,
            None,
            True,
        ),
        _call(
            ops.quantized_paged_attention if is_int8 else ops.paged_attention,
            [[part.flatten(0, 1) for part in queries], *paged],
            *places,
        ),
    )


def _in_turn(calls: Sequence[Callable[[], Tensor]]) -> Callable[[], list[Tensor]]:
    return lambda: [call() for call in calls]


@torch.inference_mode()
def compare(quick: bool) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for work, dtype in itertools.product(_WORK[: 1 if quick else None], (torch.float16, torch.int8)):
        batch, count, length, (_, kv_heads, width) = work
        copies = (
            1 if count > 16 else ROTATED_BYTES // (2 * batch * length * kv_heads * width * dtype.itemsize) + 1
        )
        whole, paged = zip(*(_calls(work, dtype) for _ in range(copies)), strict=True)
        torch.testing.assert_close(paged[0](), whole[0]().flatten(0, 1))
        times = interleaved({"whole": _in_turn(whole), "paged": _in_turn(paged)}, 15)
        rows.append(
            {
                "work": work,
                "dtype": str(dtype).removeprefix("torch."),
                "ratio": times["paged"] / times["whole"],
            }
        )
    print_table(
        [
            "sequences x queries, context",
            "heads",
            "cache",
            f"time in pages of {_PAGE} over contiguous (target 1.1x)",
        ],
        [
            [
                "{} x {}, {}".format(*row["work"]),
                "/".join(map(str, row["work"][3])),
                row["dtype"],
                f"{row['ratio']:.2f}x",
            ]
            for row in rows
        ],
    )
    return rows

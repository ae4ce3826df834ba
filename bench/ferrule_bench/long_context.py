"""In a cache of 131,072 rows: time follows the rows attended, and memory does not grow with S x L."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule_bench.timing import interleaved, print_table

_CAPACITY = 131072


def _kibibytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found.group(1))


def run() -> list[dict[str, Any]]:
    key, value = (torch.randn(1, 3, _CAPACITY, 64).transpose(1, 2) for _ in "kv")
    results: list[dict[str, Any]] = []
    for queries, end, window in (
        (1, 1024, None),
        (1, 16384, None),
        (1, _CAPACITY, None),
        (1, _CAPACITY, 1024),
        (128, _CAPACITY, None),
        (1024, _CAPACITY, None),
    ):
        query = torch.randn(1, queries, 9, 64)
        attend = functools.partial(
            ferrule.ops.attention,
            query,
            key,
            value,
            end - queries,
            is_causal=True,
            window=window,
            out=torch.zeros_like(query),
        )
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _kibibytes("VmRSS")
        seconds = interleaved({"": attend}, 3)[""]
        results.append(
            {
                "queries": queries,
                "end": end,
                "window": window,
                "seconds": seconds,
                "extra_bytes": max(_kibibytes("VmHWM") - before, 0) << 10,
            }
        )
    rows = [
        [
            r["queries"],
            r["end"],
            r["window"] or "-",
            f"{r['seconds'] * 1e3:.3f}",
            f"{r['extra_bytes'] / 2**20:.1f}",
            f"{9 * r['queries'] * r['end'] * 4 / 2**20:.1f}",
        ]
        for r in results
    ]
    print_table(
        ["queries", "rows in use", "window", "ms", "peak memory grew, MiB", "the scores would be, MiB"], rows
    )
    return results

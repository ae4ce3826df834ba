"""Attention against the fastest of PyTorch's forms, ExecuTorch, ONNX Runtime and ggml."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from ferrule_bench import long_context
from ferrule_bench.attention_case import Case, Contender, Unsuited
from ferrule_bench.attention_peers import PEERS, ours
from ferrule_bench.timing import Limits, Request, print_table, seconds, settle

_OURS = "Ferrule"
_HEADS = ((32, 8, 128), (9, 3, 64), (12, 12, 64))
_HALF = ("bfloat16", "float16")
# Our dtypes, and those of the peers that they are held against.
_PRECISIONS = {
    "float32": (("float32",), ("float32",)),
    "16-bit": (_HALF, _HALF),
    "int8": (("int8",), (*_HALF, "int8")),
}
_TARGETS = {
    ("decode", "float32"): 3,
    ("decode", "16-bit"): 4,
    ("decode", "int8"): 4.5,
    ("prefill", "float32"): 1.7,
    ("prefill", "16-bit"): 1.7,
    ("rows", "float32"): 2,
    ("batch", "float32"): 2,
}
_TITLES = {"decode": "decode", "prefill": "causal prefill", "rows": "2 to 16 query rows", "batch": "batch 8"}
_ALLOWED_ERROR = {
    "float32": 5e-3,
    "float16": 0.1,
    "bfloat16": 0.1,
    "int8": 0.1,
}  # ggml sums float16 in float16


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """ExecuTorch logs a line on every call."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _cases(work: str, quick: bool) -> Iterator[Case]:
    contexts = (
        (512,)
        if work == "prefill" and quick
        else (512, 2048)
        if work == "prefill"
        else (4096,)
        if quick
        else (512, 4096, 16384)
    )
    for heads, context, layout in itertools.product(_HEADS, contexts, ("BHSD", "BSHD")):
        counts = {"prefill": [context], "rows": [4] if quick else [2, 4, 8, 16]}.get(work, [1])
        yield from (Case(heads, context, layout, count, 8 if work == "batch" else 1) for count in counts)


def _turn(contender: Contender) -> float:
    settle()
    if len(contender.calls) > 2:
        contender.calls[-1]()  # wakes its own threads
    return seconds(lambda: [call() for call in contender.calls]) / len(contender.calls)


def _enter(
    case: Case, precisions: list[str], errors: dict[str, str]
) -> dict[tuple[str, str], tuple[Contender, float]]:
    """The contenders that run and give the right result, each with the time of that first call."""
    expected = case.expected()
    entered = {}
    wanted = [(_OURS, dtype) for precision in precisions for dtype in _PRECISIONS[precision][0]]
    wanted += [
        (name, dtype) for precision in precisions for dtype in _PRECISIONS[precision][1] for name in PEERS
    ]
    for name, dtype in dict.fromkeys(wanted):
        try:
            contender = (PEERS | {_OURS: ours})[name](case, dtype)
            start = time.perf_counter()
            returned = contender.calls[0]()
            elapsed = time.perf_counter() - start
            error = (contender.result(returned).float() - expected).norm() / expected.norm()
            if not error < _ALLOWED_ERROR[dtype]:
                raise RuntimeError(f"its result is off by {error:.2g} of the right one's norm, at {case}")
            entered[name, dtype] = contender, elapsed
        except Unsuited:
            pass
        except Exception as problem:
            if name == _OURS:
                raise
            errors.setdefault(f"{name}, {dtype}", str(problem).partition("\n")[0][:200])
    return entered


def _measure(work: str, case: Case, turns: int, errors: dict[str, str]) -> Iterator[dict[str, Any]]:
    precisions = [precision for kind, precision in _TARGETS if kind == work]
    entered = _enter(case, precisions, errors)
    # A call of over a second, and five times PyTorch's, needs no second look.
    samples = {
        key: [first] if key[1] != "int8" and first > max(1, 5 * entered["PyTorch", key[1]][1]) else []
        for key, (_, first) in entered.items()
    }
    running = {key: contender for key, (contender, _) in entered.items() if not samples[key]}
    limits = Limits()

    def peers(precision: str) -> dict[tuple[str, str], float]:
        return {
            key: statistics.median(found)
            for key, found in samples.items()
            if key[0] != _OURS and key[1] in _PRECISIONS[precision][1]
        }

    for _ in range(turns):
        for key, contender in running.items():
            samples[key].append(_turn(contender))
        settle()
        limits.sample()
        # A peer at over twice the time of the best is not timed again.
        close = {
            key
            for precision in precisions
            for key in peers(precision)
            if min(samples[key]) < 2 * min(peers(precision).values())
        }
        running = {key: contender for key, contender in running.items() if key[0] == _OURS or key in close}

    for precision in precisions:
        dtypes, times = _PRECISIONS[precision][0], peers(precision)
        own = statistics.geometric_mean(statistics.median(samples[_OURS, dtype]) for dtype in dtypes)
        # Half of int8's products are integer ones, for which the float peak is no limit.
        arithmetic = case.operations() / (2 if precision == "int8" else 1) / limits.operations_a_second
        least = max(arithmetic, case.cache_bytes(dtypes[0]) / limits.bytes_a_second)
        best = min(times, key=times.__getitem__)
        yield {
            "work": work,
            "precision": precision,
            "heads": case.heads,
            "layout": case.layout,
            "context": case.context,
            "queries": case.queries,
            "batch": case.batch,
            "seconds": own,
            "peers": {", ".join(key): found for key, found in times.items()},
            "fastest": ", ".join(best),
            "ratio": times[best] / own,
            "of_limit": least / own,
            "least_seconds": least,
            "bytes_a_second": limits.bytes_a_second,
            "operations_a_second": limits.operations_a_second,
        }


def _over(rows: list[dict[str, Any]], peer: str) -> str:
    """The geometric mean over the cases that the peer can run, in its best form for each."""
    found = [[taken for name, taken in row["peers"].items() if name.startswith(peer)] for row in rows]
    ratios = [min(times) / row["seconds"] for times, row in zip(found, rows, strict=True) if times]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"


def _summarise(results: list[dict[str, Any]]) -> None:
    names, table = ("PyTorch", "ExecuTorch", "ONNX Runtime", "ggml"), []
    for (work, precision), target in _TARGETS.items():
        rows = [row for row in results if (row["work"], row["precision"]) == (work, precision)]
        if rows:
            worst, reached = (
                min(row["ratio"] for row in rows),
                statistics.geometric_mean(row["of_limit"] for row in rows),
            )
            table.append(
                [
                    f"{_TITLES[work]}, {precision}",
                    f"{target}x",
                    _over(rows, ""),
                    f"{worst:.2f}x",
                    f"{reached:.0%}",
                    *(_over(rows, name) for name in names),
                ]
            )
    print_table(["work", "target", "over the fastest", "worst shape", "of the limit", *names], table)
    long = [row["of_limit"] for row in results if row["work"] == "prefill" and row["context"] == 2048]
    if long:
        print(
            f"\nPrefill of 2048 tokens reaches {statistics.geometric_mean(long):.0%} of the FMA peak "
            "(target: 75%)."
        )
    bandwidths, peak = (
        sorted(row["bytes_a_second"] / 1e9 for row in results),
        statistics.median(row["operations_a_second"] for row in results),
    )
    print(
        f"Limits: {bandwidths[0]:.0f} to {bandwidths[-1]:.0f} GB/s (median "
        f"{statistics.median(bandwidths):.0f}), and {peak / 1e9:.0f} GFLOP/s."
    )


def run(request: Request) -> dict[str, Any]:
    for name in request.only:
        if name not in (*_TITLES, "long"):
            raise ValueError(f"the kinds of work are {', '.join(_TITLES)} and long, not {name!r}")
    results: list[dict[str, Any]] = []
    errors: dict[str, str] = {}
    with torch.inference_mode():
        for work in [work for work in _TITLES if work in (request.only or _TITLES)]:
            for case in _cases(work, request.quick):
                with _without_stderr():
                    rows = list(_measure(work, case, 3 if request.quick else 5, errors))
                for row in rows:
                    results.append(row)
                    print(
                        f"{row['precision']:8}{case!s:36}{row['seconds'] * 1e6:9.0f} us "
                        f"{row['of_limit']:5.0%} of the limit"
                        f"{row['ratio']:6.2f}x {row['fastest']}",
                        flush=True,
                    )
        if results:
            _summarise(results)
        print(*(f"{name} did not run: {error}\n" for name, error in errors.items()), sep="", end="")
        long = long_context.run() if "long" in request.only or not (request.only or request.quick) else []
    return {"results": results, "errors": errors, "long_context": long}

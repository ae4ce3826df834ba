"""The operators other than attention, each against the faster of eager and compiled PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ferrule_bench.operators import hadamard, lora, primitives, rotary, vocabulary
from ferrule_bench.operators.work import Function, Row, Work
from ferrule_bench.timing import ROTATED_BYTES, Limits, Request, interleaved, print_table

ROWS = [*rotary.ROWS, *lora.ROWS, *hadamard.ROWS, *vocabulary.ROWS, *primitives.ROWS]

OURS = "Ferrule"
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
NEAR_THE_LIMIT = 0.85


def _outcome(work: Work, function: Function) -> list[torch.Tensor]:
    inputs = [x.clone() if i in work.written else x for i, x in enumerate(work.inputs)]
    returned = function(*inputs)
    results = [inputs[i] for i in work.written] or (
        [returned] if isinstance(returned, torch.Tensor) else list(returned)
    )
    return work.summary(*results) if work.summary else results


def check_agreement(name: str, work: Work, peers: dict[str, Function]) -> None:
    ours = _outcome(work, work.ours)
    for peer, function in peers.items():
        for own, theirs in zip(ours, _outcome(work, function), strict=True):
            allowed = _TOLERANCES.get(own.dtype, 0) if work.tolerance is None else work.tolerance
            error = (own.double() - theirs.double()).norm() / theirs.double().norm()
            if own.shape != theirs.shape or not error <= allowed:
                raise RuntimeError(
                    f"{name}, {work.shape}: {OURS} and {peer} differ by {error:.2g} of the norm"
                )


def _calls(work: Work, functions: dict[str, Function]) -> dict[str, Callable[[], object]]:
    copies = ROTATED_BYTES // sum(work.inputs[i].nbytes for i in work.rotated) + 1 if work.rotated else 1
    arguments = itertools.cycle(
        [[x.clone() if i in work.rotated else x for i, x in enumerate(work.inputs)] for _ in range(copies)]
    )

    def call(function: Function) -> Callable[[], object]:
        return lambda: function(*next(arguments))

    return {name: call(function) for name, function in functions.items()}


def _measure(row: Row, work: Work, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    peers = {f"eager, {name}": form for name, form in work.eager.items()}
    peers["compiled"] = torch.compile(work.compiled, dynamic=False, fullgraph=True)
    check_agreement(row.name, work, peers)
    calls = _calls(work, {OURS: work.ours, **peers})
    times = interleaved(calls, 1)
    # A peer at over three times the time of the best is not timed again.
    best = min(times[name] for name in peers)
    close = {name: call for name, call in calls.items() if name == OURS or times[name] < 3 * best}
    limits = Limits(ROTATED_BYTES if work.rotated else work.moved)
    limits.sample()
    times |= interleaved(close, rounds)
    limits.sample()
    limits.sample()
    own, fastest = times.pop(OURS), min(peers, key=times.__getitem__)
    least = max(work.moved / limits.bytes_a_second, work.operations / limits.operations_a_second)
    ratio, out_of_reach = times[fastest] / own, times[fastest] / least < row.target
    return {
        "row": row.name,
        "shape": work.shape,
        "seconds": own,
        "peers": times,
        "fastest": fastest,
        "ratio": ratio,
        "target": row.target,
        "of_limit": least / own,
        "met": ratio >= row.target or (out_of_reach and least / own >= NEAR_THE_LIMIT),
        "least_seconds": least,
        "bytes_a_second": limits.bytes_a_second,
        "operations_a_second": limits.operations_a_second,
    }


def _cells(result: dict[str, Any]) -> list[str]:
    return [
        result["row"],
        result["shape"],
        f"{result['seconds'] * 1e6:.1f}",
        f"{result['peers'][result['fastest']] * 1e6:.1f}",
        result["fastest"],
        f"{result['ratio']:.2f}x",
        f"{result['target']}x",
        f"{result['of_limit']:.0%}",
        "yes" if result["ratio"] >= result["target"] else "at the limit" if result["met"] else "no",
    ]


def run(request: Request) -> dict[str, Any]:
    for prefix in request.only:
        if not any(row.name.startswith(prefix) for row in ROWS):
            raise ValueError(f"no row starts with {prefix!r}; they are {', '.join(row.name for row in ROWS)}")
    results = []
    with torch.inference_mode():
        for row in [row for row in ROWS if row.name.startswith(tuple(request.only or [""]))]:
            for shape in row.shapes[:1] if request.quick else row.shapes:
                torch.manual_seed(0)
                results.append(_measure(row, row.work(*shape), 3 if request.quick else 11))
                print("{:32}{:30}{:>9} us{:>9} us {:34}{:>7}".format(*_cells(results[-1])), flush=True)
    print_table(
        ["work", "shape", "Ferrule us", "PyTorch us", "its form", "ratio", "target", "of the limit", "met"],
        [_cells(result) for result in results],
    )
    bandwidths = sorted(result["bytes_a_second"] / 1e9 for result in results)
    peaks = sorted(result["operations_a_second"] / 1e9 for result in results)
    print(
        f"\nLimits: {bandwidths[0]:.0f} to {bandwidths[-1]:.0f} GB/s, reading as many bytes as a row moves, "
        f"and {peaks[0]:.0f} to {peaks[-1]:.0f} GFLOP/s.\nA target is met at its ratio, or at "
        f"{NEAR_THE_LIMIT:.0%} of the limit where PyTorch is too near the limit for that ratio to exist."
    )
    return {"results": results}

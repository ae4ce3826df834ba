"""The CUDA kernels, each against the faster of eager and compiled PyTorch.

A kernel's time is that of a CUDA graph's replay, so that no contender waits for Python. The same calls are
then timed as users make them. Inputs take turns, so that large ones are never in L2.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

import ferrule
from ferrule_bench.cuda.rows import ROWS
from ferrule_bench.operators import NEAR_THE_LIMIT, OURS, check_agreement
from ferrule_bench.operators.work import Function, Row, Work
from ferrule_bench.timing import Request, print_table

_ROTATED_BYTES = 512 << 20
_LARGE = 64 << 20
_BANDWIDTH_TARGET = 0.7

Run = Callable[[], object]


def _seconds(run: Run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _medians(runs: Mapping[str, Run], turns: int, calls: int) -> dict[str, float]:
    times = [{name: _seconds(run) for name, run in runs.items()} for _ in range(turns + 1)][1:]
    return {name: statistics.median(turn[name] for turn in times) / calls for name in runs}


def _captured(run: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _bandwidth() -> float:
    """Of a copy, counting both directions, or of a sum if that is higher."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    times = _medians({"copy": _captured(lambda: target.copy_(source)), "sum": _captured(source.sum)}, 9, 1)
    return source.nbytes * max(2 / times["copy"], 1 / times["sum"])


def _measure(row: Row, work: Work, turns: int) -> dict[str, Any]:
    torch.compiler.reset()
    peers = {f"eager, {name}": form for name, form in work.eager.items()}
    peers["compiled"] = torch.compile(work.compiled, dynamic=False, fullgraph=True)
    check_agreement(row.name, work, peers)
    copies = min(_ROTATED_BYTES // sum(x.nbytes for x in work.inputs) + 1, 16)
    arguments = [[x.clone() for x in work.inputs] for _ in range(copies)] * (16 // copies)

    def each_input(function: Function) -> Run:
        def run() -> None:
            for inputs in arguments:
                function(*inputs)

        return run

    runs = {name: each_input(function) for name, function in {OURS: work.ours, **peers}.items()}
    calls = _medians(runs, turns, len(arguments))
    kernels = _medians({name: _captured(run) for name, run in runs.items()}, turns, len(arguments))
    return {
        "row": row.name,
        "shape": work.shape,
        "bytes": work.moved,
        "seconds": kernels,
        "call seconds": calls,
    }


def _cells(result: dict[str, Any], target: float, bandwidth: float) -> list[str]:
    def fastest(times: dict[str, float], prefix: str | tuple[str, ...] = ("eager", "compiled")) -> float:
        return min(time for name, time in times.items() if name.startswith(prefix))

    kernels, calls, large = result["seconds"], result["call seconds"], result["bytes"] >= _LARGE
    ratio, share = fastest(kernels) / kernels[OURS], result["bytes"] / kernels[OURS] / bandwidth
    verdict = "met" if ratio >= target else "at the limit" if large and share >= NEAR_THE_LIMIT else "missed"
    return [
        result["row"],
        result["shape"],
        *(f"{time * 1e6:.1f}" for time in (kernels[OURS], fastest(kernels, "eager"), kernels["compiled"])),
        f"{ratio:.2f}x",
        f"{share:.0%}" if large else "-",
        f"{fastest(calls) / calls[OURS]:.2f}x",
        "bandwidth missed" if large and share < _BANDWIDTH_TARGET and verdict == "met" else verdict,
    ]


def run(request: Request) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the cuda suite needs a GPU, and a build of PyTorch for it")
    ferrule.load_cuda_kernels()
    results, table = [], []
    with torch.inference_mode():
        bandwidth = _bandwidth()
        print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s", flush=True)
        for row in (row for row in ROWS if row.name.startswith(tuple(request.only) or "")):
            for shape in row.shapes[:2] if request.quick else row.shapes:
                torch.manual_seed(0)
                with torch.device("cuda"):
                    work = row.work(*shape)
                results.append(_measure(row, work, 3 if request.quick else 9))
                table.append(_cells(results[-1], row.target, bandwidth))
    header = [
        "work",
        "shape",
        "Ferrule us",
        "eager us",
        "compiled us",
        "over the faster",
        "of bandwidth",
        "from Python",
        "target",
    ]
    print_table(header, table)
    return {"gpu": torch.cuda.get_device_name(), "bytes a second": bandwidth, "results": results}

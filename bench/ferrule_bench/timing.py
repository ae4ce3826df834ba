"""The method: contenders take turns in one process, and a time is the median of its turns."""

from __future__ import annotations

import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ferrule

ROTATED_BYTES = 128 << 20
_BLOCK = 8 * 257 * 256  # what the probe's eight streams read together


class Request(NamedTuple):
    library: Path | None
    only: list[str]
    quick: bool


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = [
        re.search(rf"^{name}\s*: (.*)", cpuinfo, re.MULTILINE)
        for name in ("model name", "cpu family", "model")
    ]
    name, family, model = (field.group(1) if field else "" for field in fields)
    processor = f"{name} (family {family}, model {model})" if name else platform.machine()
    return {
        "processor": processor,
        "tier": ferrule.cpu_tier(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    turns: int,
    least_seconds: float = 0.01,
    between: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    calls = {
        name: max(1, int(least_seconds / min(seconds(function) for _ in range(2))))
        for name, function in contenders.items()
    }
    times = []
    for _ in range(turns):
        times.append({name: seconds(function, calls[name]) for name, function in contenders.items()})
        between()
    return {name: statistics.median(turn[name] for turn in times) for name in contenders}


def settle(wakes: bool = True) -> None:
    """Waits until the last contender's threads have stopped spinning, then by default wakes PyTorch's."""
    for _ in range(100):
        busy = time.process_time()
        time.sleep(0.008)
        if time.process_time() - busy < 0.002:
            break
    if wakes:
        _probe()[0].multiply_add(200_000)


class Limits:
    """What the processor can do right now. Call `sample` between the turns of a measurement.

    The bandwidth is that of reading `footprint` bytes again and again, from whichever cache holds them."""

    def __init__(self, footprint: int = ROTATED_BYTES) -> None:
        self.blocks = max(footprint // (_BLOCK * torch.get_num_threads()), 1) * torch.get_num_threads()
        self.bandwidths: list[float] = []
        self.peaks: list[float] = []

    def sample(self) -> None:
        kernels, everything = _probe()
        operations = kernels.multiply_add(1_000_000)
        self.peaks.append(operations / seconds(lambda: kernels.multiply_add(1_000_000)))
        data = everything[: self.blocks * _BLOCK]
        passes = len(everything) // len(data)
        for _ in range(2 if passes > 1 else 0):
            kernels.read(data)
        self.bandwidths.append(len(data) / seconds(lambda: kernels.read(data), passes))

    @property
    def bytes_a_second(self) -> float:
        return statistics.median(self.bandwidths)

    @property
    def operations_a_second(self) -> float:
        return statistics.median(self.peaks)


@functools.cache
def _probe() -> tuple[Any, torch.Tensor]:
    data = torch.randint(256, (_BLOCK * (ROTATED_BYTES // _BLOCK + 1),), dtype=torch.uint8)
    return ferrule.load(Path(__file__).with_name("limits")), data


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, so that it can go into the docs as it is."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    print(
        "", *("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines), sep="\n", flush=True
    )

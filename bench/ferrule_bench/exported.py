"""An exported decoder: its start from the shell."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ferrule
from ferrule_bench.model_costs import CHECKPOINT
from ferrule_bench.timing import print_table

# A child's peak starts at its parent's, so a small process stands between.
_MEASURER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def _start(folder: str, turns: int) -> dict[str, float]:
    commands = {
        "first token": ["-m", "ferrule", "generate", folder, "--prompt=The sea is", "--max-new-tokens=1"],
        "import torch": ["-c", "import torch"],
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in commands}
    for _ in range(turns):
        for name, words in commands.items():
            said = subprocess.check_output([sys.executable, "-c", _MEASURER, *words])
            runs[name].append([*map(float, said.split())])
    times = {name: statistics.median(taken for taken, _ in each) for name, each in runs.items()}
    files = sum(map(os.path.getsize, Path(folder).iterdir()))
    return times | {"peak": max(peak for _, peak in runs["first token"]), "files": files}


def decoder(turns: int) -> dict[str, float] | str:
    try:
        model: Any = ferrule.from_pretrained(CHECKPOINT, "int4", "float16")
    except OSError as error:
        print(f"\nNo exported model, since {CHECKPOINT} could not be loaded: {error}")
        return str(error)
    with tempfile.TemporaryDirectory() as folder:
        ferrule.export(model, folder)
        r = _start(folder, turns)
    print_table(
        ["SmolLM2-135M in int4, exported", "Ferrule", "beside", "ratio"],
        [
            [title, f"{r[ours] * unit:.2f}", f"{r[other] * unit:.2f}", f"{r[ours] / r[other]:.2f}"]
            for title, ours, other, unit in (
                (
                    "seconds from the shell to the first token; `import torch`",
                    "first token",
                    "import torch",
                    1,
                ),
                ("MB at the peak; the folder", "peak", "files", 1e-6),
            )
        ],
    )
    return r

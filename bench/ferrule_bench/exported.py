"""An exported decoder: its start from the shell, and its steps against the memory's bandwidth."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy

import ferrule
from ferrule._run.native import Programs
from ferrule.models.weights.packed import held_bytes
from ferrule_bench.model_costs import CHECKPOINT
from ferrule_bench.timing import Limits, print_table, seconds, settle

_CONTEXT, _STEPS = 128, 32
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


def _step(folder: str, needed: int, turns: int) -> dict[str, float]:
    limits, times, token = Limits(needed), [], {"input_ids": numpy.array([[7]])}
    with Programs(Path(folder), False).session() as session:
        for _ in range(3 * turns):
            settle()
            limits.sample()
            time.sleep(0.05)  # for PyTorch's threads to stop spinning
            session.empty()
            session.run("step", {"input_ids": numpy.arange(_CONTEXT)[None]})
            times.append(seconds(functools.partial(session.run, "step", token), _STEPS))
    return {"step": statistics.median(times), "limit": needed / limits.bytes_a_second}


def decoder(turns: int) -> dict[str, float] | str:
    try:
        model: Any = ferrule.from_pretrained(CHECKPOINT, "int4", "float16")
    except OSError as error:
        print(f"\nNo exported model, since {CHECKPOINT} could not be loaded: {error}")
        return str(error)
    config = model.config
    row_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    with tempfile.TemporaryDirectory() as folder:
        ferrule.export(model, folder)
        needed = held_bytes(model) + row_bytes * (_CONTEXT + _STEPS // 2)
        r = _start(folder, turns) | _step(folder, needed, turns)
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
                (f"ms for a step at a context of {_CONTEXT}; to read its bytes", "step", "limit", 1e3),
            )
        ],
    )
    return r

"""Ferrule's benchmarks, which `ferrule bench` runs."""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SUITES = ("operators", "overhead", "hosts", "build", "attention", "linear", "model", "serve")
DEVICE_SUITES = ("cuda",)  # run only when named
_PLOTTED = {"attention", "model"}


def run(
    suites: Sequence[str],
    library: Path | None,
    only: list[str],
    json_path: Path | None,
    plot: Path | None,
    quick: bool,
) -> int:
    """With no suites, times `library`. With several, the JSON has a key for each."""
    from ferrule_bench.timing import Request, machine

    facts = machine()
    print(", ".join(f"{name}: {fact}" for name, fact in facts.items()), flush=True)
    everything: dict[str, Any] = {"machine": facts}
    for suite in suites or ["library"]:
        if len(suites) > 1:
            print(f"\n## {suite}\n", flush=True)
        results = importlib.import_module(f"ferrule_bench.{suite}").run(Request(library, only, quick))
        everything |= {suite: results} if len(suites) > 1 else results
        if json_path:
            json_path.write_text(json.dumps(everything, indent=1))
        if plot and suite in _PLOTTED:
            path = plot.with_stem(f"{plot.stem}-{suite}") if suite != min({*suites} & _PLOTTED) else plot
            getattr(importlib.import_module("ferrule_bench.plot"), suite)(results, path)
    return 0

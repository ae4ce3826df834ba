"""Ferrule's benchmarks, which `ferrule bench` runs."""

from __future__ import annotations

import importlib
import json
from pathlib import Path

SUITES = ("attention", "build", "overhead")


def run(
    suite: str | None,
    library: Path | None,
    only: list[str],
    json_path: Path | None,
    plot: Path | None,
    quick: bool,
) -> int:
    from ferrule_bench.timing import Request, machine

    facts = machine()
    print(", ".join(f"{name}: {fact}" for name, fact in facts.items()), flush=True)
    module = importlib.import_module(f"ferrule_bench.{suite or 'library'}")
    results = {"machine": facts, **module.run(Request(library, only, quick))}
    if json_path:
        json_path.write_text(json.dumps(results, indent=1))
    if plot and suite == "attention":
        importlib.import_module("ferrule_bench.plot").attention(results, plot)
    return 0

"""Times a library's kernels against their references, on its `samples` or on large drawn inputs."""

from __future__ import annotations

import functools
import random
from typing import Any

import torch

import ferrule
from ferrule._check.draw import LARGE, Drawer, Undrawable
from ferrule._check.examine import Examination, Refused
from ferrule._check.inputs import Inputs
from ferrule._check.run import entries_of
from ferrule._torch.registry import operator_named
from ferrule._torch.signature import tensors
from ferrule_bench.timing import Request, interleaved, print_table


def _measure(entry: dict[str, Any], sample: dict[str, Any], request: Request) -> dict[str, Any]:
    op = operator_named(entry["name"])
    drawn = Drawer(entry, op.definition, random.Random(0), LARGE, 1 << (28 if sample else 24)).draw(
        sample, {}
    )
    inputs = Inputs(op.definition, entry, drawn, None, 0)
    examination = Examination(op, entry, inputs)
    args, kwargs = op.definition.signature.split(inputs.values)
    assert request.library
    wrapper = getattr(ferrule.load(request.library), entry["function"])
    plain = all(name.isidentifier() and name in getattr(wrapper, "__annotations__", {}) for name in kwargs)
    contenders = {"kernel": functools.partial(wrapper if plain else op.public, *args, **kwargs)}
    notes = list(examination.kernel_findings())
    if op.definition.reference:
        contenders["eager"] = functools.partial(op.definition.reference, *args, **kwargs)
        torch.compiler.reset()
        compiled = functools.partial(torch.compile(op.definition.reference, dynamic=False), *args, **kwargs)
        try:
            with torch.inference_mode():
                compiled()
            contenders["compiled"] = compiled
        except Exception as error:
            notes.append(f"the reference does not compile: {str(error).partition(chr(10))[0]}")
    with torch.inference_mode():
        times = interleaved(contenders, 3 if request.quick else 11)
    shapes = " ".join(
        f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors(inputs.values)[:3]
    )
    return {"op": entry["name"], "inputs": shapes, "seconds": times, "notes": notes}


def run(request: Request) -> dict[str, Any]:
    assert request.library
    results, rows = [], []
    for entry in entries_of(request.library, request.only):
        for sample in entry["samples"] or [{}]:
            try:
                results.append(_measure(entry, sample, request))
            except (Undrawable, Refused) as error:
                print(f"{entry['name']} was not timed; give it `samples` ({error})")
    for result in results:
        times = result["seconds"]
        cells = [
            f"{times[name] * 1e6:.1f}" if name in times else "-" for name in ("kernel", "eager", "compiled")
        ]
        peers = [time for name, time in times.items() if name != "kernel"]
        rows.append(
            [result["op"], result["inputs"], *cells, f"{min(peers) / times['kernel']:.2f}x" if peers else "-"]
        )
    print_table(["operator", "inputs", "kernel us", "eager us", "compiled us", "over the faster"], rows)
    for result in results:
        print(*(f"{result['op']}: {note}\n" for note in result["notes"]), sep="", end="")
    return {"results": results}

"""A launch whose grid or shared memory grows with a dimension, until it passes the device's limit."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterator

import torch

from ferrule._check.draw import Undrawable
from ferrule._check.examine import Examination
from ferrule._check.progress import Progress
from ferrule._check.subject import Subject
from ferrule._check.targets import Fault, Simulated

_LENGTHS = 1 << 11, 1 << 14, 1 << 17
_TILED = (1 << 22) + 64  # more than 65,535 tiles of 64
_OTHERS = (1, 1, 2), (1, 2, 4, 8, 16, 32, 64)
_SECONDS, _SECONDS_AN_ELEMENT, _MOST_WAIT = 0.05, 1e-8, 20
_REFUSED = re.compile(r"cudaError(InvalidConfiguration|InvalidValue|LaunchOutOfResources)")


def _refusal(examination: Examination) -> str:
    try:
        examination.call(examination.inputs.values)
    except Fault as fault:
        return str(fault)
    except RuntimeError as error:  # the kernel's own refusal is no fault
        return f"launch past CUDA's limits: {error}" if _REFUSED.search(str(error)) else ""
    return ""


def _early_refusal(examination: Examination) -> str:
    """The simulator refuses a launch at once, and would take minutes over a right one. So a fork tries."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            examination.progress = Progress()
            elements = sum(placed.tensor.numel() for placed in examination.inputs.placed)
            signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_AN_ELEMENT * elements)
            signal.alarm(_MOST_WAIT)
            os.write(writer, _refusal(examination).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as said:
        refusal = said.read().decode()
    os.waitpid(child, 0)
    return refusal


def findings(subject: Subject, name: str) -> Iterator[str]:
    entry = subject.entry
    bounds = {
        int(n)
        for c in entry["clauses"]
        if re.search(rf"\b{name}\b", c["text"])
        for n in re.findall(r"\b\d{3,6}\b", c["text"])
    }
    is_quick_to_draw = not entry.get("draw") and not any(clause["elements"] for clause in entry["clauses"])
    refusal = _early_refusal if isinstance(subject.target, Simulated) else _refusal
    for length in sorted(
        {*_LENGTHS, *bounds, *(n - 1 for n in bounds), *([_TILED] if is_quick_to_draw else [])}
    ):
        with contextlib.suppress(Undrawable):
            drawn = subject.draw(f"launch {name}", _OTHERS, 1 << 24, subject.choices(0), {name: length})
            if problem := refusal(subject.examine(drawn)):
                yield f"{problem}, with {name} = {length}"
                return

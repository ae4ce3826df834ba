"""What a kernel keeps between calls or shares among them, and what it assumes of its arguments' addresses."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferrule._check import sanitize
from ferrule._check.compare import Outputs
from ferrule._check.draw import SMALL
from ferrule._check.examine import Examination
from ferrule._check.inputs import is_free
from ferrule._check.subject import Subject
from ferrule._torch import bridge

_libc = ctypes.CDLL(None)
_CALLER_SIZES = (2, 4), (2, 3, 5), (8, 16), (33, 64, 128)
_LEAK_SIZES = (2, 3, 5), SMALL, (1, 2, 300, 1100), (1, 2, 5000)
_SMALLEST_BLOCK, _MOST_LEAKED, _FREE_RUNS = 16, 1 << 27, 12
_SCREEN = 12  # calls; malloc counts a few freed blocks of each size as in use


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)  # of struct mallinfo2


def _looks_within(subject: Subject) -> bool:
    return bool(subject.op.definition.backends) and subject.target.is_cpu


def _held() -> tuple[int, int]:
    """The bytes in use from malloc, and those that the process has mapped."""
    _libc.mallinfo2.restype = _Heap
    _, _, _, _, in_mappings, _, _, in_arenas, _, _ = _libc.mallinfo2().counts
    return in_arenas + in_mappings, int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


def _lost_in_each(examination: Examination, calls: int) -> int:
    """A cache stops growing, so only what each of three rounds loses counts."""
    marks = []
    for _ in range(4):
        for _ in range(calls):
            examination.call_here(examination.inputs.restore())
        gc.collect(0)
        marks.append(_held())
    heap, mapped = (
        min(b - a for a, b in itertools.pairwise(kind)) // calls for kind in zip(*marks, strict=True)
    )
    return heap if heap >= _SMALLEST_BLOCK else mapped if mapped >= mmap.PAGESIZE else 0


def leak_findings(subject: Subject, number: int) -> Iterator[str]:
    if not _looks_within(subject):
        return
    subject.seeks("leaks")
    if sanitize.is_active() or not hasattr(_libc, "mallinfo2"):
        return
    pools = [_LEAK_SIZES[number % 4], SMALL]
    examination = subject.examine(subject.taken(f"leak {number}", pools, subject.choices(number), 1 << 16))
    subject.progress.covers("leaks")
    with contextlib.suppress(RuntimeError):
        lost = _lost_in_each(examination, _SCREEN)
        if lost and (lost := _lost_in_each(examination, min(max(_MOST_LEAKED // 4 // lost, 1), 100))):
            yield f"leak: each call keeps about {lost} bytes; take memory from fr_scratch, or free it"


def _at_once(examinations: list[Examination], in_lockstep: bool) -> list[Outputs]:
    given, barrier = [e.inputs.copies(False) for e in examinations], threading.Barrier(2)

    def call(examination: Examination, values: list[Any]) -> Outputs:
        torch.set_num_threads(1)  # so that this thread starts no pool of its own
        barrier.wait()
        return examination.outputs(examination.call_here, values)

    threads = torch.get_num_threads()
    bridge.lib.fr_torch_pair_callers(in_lockstep)
    try:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(call, examinations, given))
    finally:
        bridge.lib.fr_torch_pair_callers(False)
        torch.set_num_threads(threads)


def caller_findings(subject: Subject, number: int) -> Iterator[str]:
    """Two threads call it at once, with equal sizes or in odd cases with their own."""
    tags = subject.op.definition.tags
    if not _looks_within(subject) or any(tag.startswith("nondeterministic") for tag in tags):
        return
    subject.seeks("two callers")
    pools = [_CALLER_SIZES[number % 4], SMALL]
    both = [
        subject.examine(
            subject.taken(f"callers {number} {i * (number % 2)}", pools, subject.choices(number), 1 << 16), i
        )
        for i in range(2)
    ]
    subject.progress.at(condition="under two callers")
    with contextlib.suppress(RuntimeError):
        alone, again = ([e.outputs(e.call, e.inputs.copies(False)) for e in both] for _ in range(2))
        if any(map(Examination.first_difference, both, again, alone)):  # it is meant to remember
            return
        subject.progress.covers("two callers")
        for run in range(1 + _FREE_RUNS * (number % 4 == 3)):
            differences = map(Examination.first_difference, both, _at_once(both, run == 0), alone, (4, 4))
            if problem := next(filter(None, differences), None):
                yield f"wrong under two callers: {problem}; they share something, such as a static buffer"
                return


def _alike(examination: Examination) -> Iterator[tuple[int, int]]:
    """The pairs of arguments of which the second can hold what the first does."""
    entry, params, values = examination.entry, examination.signature.arguments, examination.inputs.values
    given = [i for i, value in enumerate(values) if isinstance(value, Tensor) and not params[i].is_out]
    for i, j in itertools.combinations(given, 2):
        a, b, names = values[i], values[j], (params[i].name, params[j].name)
        is_allowed = is_free(names[1], entry) and entry["ranges"].get(names[1]) in (
            None,
            entry["ranges"].get(names[0]),
        )
        if (
            is_allowed
            and (a.shape, a.dtype) == (b.shape, b.dtype)
            and not (params[i].written and params[j].written)
        ):
            yield i, j


def twice_findings(subject: Subject, number: int) -> Iterator[str]:
    """One tensor for two arguments, against two equal tensors."""
    params = subject.op.definition.signature.arguments
    if not subject.op.definition.backends or sum(p.code in ("T", "?T") for p in params) < 2:
        return
    pools = [[(5,), (32,), (19,), (8,)][number % 4], (1, 2, 4)]
    examination = subject.examine(subject.taken(f"twice {number}", pools, subject.choices(number), 1 << 16))
    for i, j in itertools.islice(_alike(examination), 8):
        held = f"with one tensor for {params[i].name} and {params[j].name}"
        for _ in subject.tiers(held):
            apart, shared = (examination.inputs.copies(False) for _ in range(2))
            apart[j], shared[j] = apart[i].clone(), shared[i]
            with contextlib.suppress(RuntimeError):
                wanted, got = (examination.outputs(examination.call, values) for values in (apart, shared))
                if not (problem := examination.first_difference(got, wanted, 4)):
                    continue
                again = examination.inputs.copies(False)
                again[j] = again[i].clone()
                # Unless its results differ from call to call in any case.
                if not examination.first_difference(examination.outputs(examination.call, again), wanted):
                    yield f"wrong for one tensor twice: {held}, {problem}"
                    return

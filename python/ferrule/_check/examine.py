"""Runs one operator and its reference on one set of inputs. Each finding is a line that names its kind."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ferrule._check import memory, rounding, usual
from ferrule._check.compare import Comparison, Outputs, position
from ferrule._check.inputs import Inputs, bytes_of
from ferrule._check.progress import Progress
from ferrule._check.targets import CURRENT_TIER, Target
from ferrule._torch import bridge
from ferrule._torch.operator import Operator
from ferrule._torch.signature import map_tensors

_FILLS = (0xFF, 0x4B)
_OVERRUN = "write out of bounds: memory beside a result, a copied argument or scratch changed"
_MODE = (
    "floating-point mode left on: the kernel or a task changed its thread's rounding or flushing to zero, "
    "and did not put it back"
)
IN_LOCKSTEP = 2


class Schedule(NamedTuple):
    """How a kernel's loops are run."""

    threads: int
    order: int  # an fr_schedule

    def __str__(self) -> str:
        order = ("in order", "in reverse", "at once")[self.order]
        return f"with each loop split among {self.threads} workers {order}"


_ALONE = Schedule(1, 0)


class Refused(Exception):
    """The operator raised for inputs that its contract allows."""


class Examination(Comparison):
    def __init__(
        self,
        op: Operator,
        entry: dict[str, Any],
        inputs: Inputs,
        target: Target = CURRENT_TIER,
        progress: Progress | None = None,
        reference_bytes: int | None = None,
    ) -> None:
        super().__init__(entry["tolerance"], op.definition.compare)
        self.reference_bytes = reference_bytes
        self.op, self.entry, self.inputs, self.target = op, entry, inputs, target
        self.first_outputs: Outputs | None = None
        self.in_graph: list[bool] = []  # for each output: one whose gradient no formula names is not
        self.definition = op.definition
        self.signature, self.progress = op.definition.signature, progress or Progress()
        self.compares = bool(op.definition.reference and op.definition.backends)

    def of(self, inputs: Inputs) -> Examination:
        """Of the same operator, for other inputs or for these once they have changed."""
        other = Examination(self.op, self.entry, inputs, self.target, self.progress, self.reference_bytes)
        other.in_graph = self.in_graph
        return other

    def usual_size(self, name: str) -> float:
        return usual.size(self, name)

    @contextlib.contextmanager
    def running_reference(self) -> Iterator[None]:
        bound = memory.bounded(self.reference_bytes) if self.reference_bytes else contextlib.nullcontext()
        with self.progress.running("reference"), bound:
            yield

    def call(self, values: list[Any]) -> Any:
        with self.progress.running("kernel") if self.definition.backends else self.running_reference():
            return self.target.run(self.call_here, self.signature, values)

    def call_here(self, values: list[Any]) -> Any:
        args, kwargs = self.signature.split(values)
        return self.op.public(*args, **kwargs)

    def call_reference(self, values: list[Any]) -> Any:
        assert self.definition.reference
        with self.running_reference():
            return self.definition.call(self.definition.reference, values)

    def outputs(self, function: Callable[[list[Any]], Any], values: list[Any]) -> Outputs:
        """The new results and then the written arguments, with lists taken apart."""
        torch.manual_seed(0)
        returned = function(values)
        params = self.signature.results
        results = [] if all(p.returns_argument for p in params) else self.signature.unpack(returned)
        named = [(p.name, value) for p, value in zip(params, results, strict=False) if not p.returns_argument]
        named += [
            (p.name, value) for p, value in zip(self.signature.arguments, values, strict=True) if p.written
        ]
        return [
            pair
            for name, value in named
            for pair in (
                [(f"{name}[{i}]", item) for i, item in enumerate(value)]
                if isinstance(value, list | tuple)
                else [(name, value)]
            )
        ]

    @functools.cached_property
    def expected(self) -> list[Outputs | Exception]:
        """In float64, and in the inputs' own dtypes, in case rounding is part of the operator's meaning."""
        outcomes: list[Outputs | Exception] = []
        for widen in (True, False):
            try:
                outcomes.append(self.outputs(self.call_reference, self.inputs.copies(widen)))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def guarded_call(
        self, values: list[Any], fill: int = _FILLS[0], schedule: Schedule = _ALONE
    ) -> tuple[Outputs, list[str]]:
        """And the harm that it did, other than to its inputs."""
        bridge.lib.fr_torch_schedule(*schedule)
        bridge.lib.fr_torch_guard(fill)
        bridge.lib.fr_torch_float_mode_was_left()
        try:
            outputs = self.outputs(self.call, values)
        except RuntimeError as error:
            raise Refused(str(error)) from None
        finally:
            overruns = bridge.lib.fr_torch_guard(-1)
            left_mode = bridge.lib.fr_torch_float_mode_was_left()
        return outputs, ([_OVERRUN] if overruns else []) + ([_MODE] if left_mode else [])

    def guarded_run(self, fill: int = _FILLS[0], schedule: Schedule = _ALONE) -> tuple[Outputs, list[str]]:
        outputs, findings = self.guarded_call(self.inputs.restore(), fill, schedule)
        findings += filter(None, (placed.stray_write() for placed in self.inputs.placed))
        return [(name, map_tensors(torch.clone, value)) for name, value in outputs], findings

    def two_runs(self, schedule: Schedule = _ALONE) -> tuple[Outputs, Outputs, list[str]]:
        """On one thread and under the schedule, over different fills. And what they did to memory."""
        first, findings = self.guarded_run()
        self.progress.at(
            condition=self.progress.place.condition or (str(schedule) if schedule != _ALONE else "")
        )
        second, more = self.guarded_run(_FILLS[1], schedule)
        findings += [f"{finding}, {schedule}" for finding in more if finding not in findings]
        for (name, a), (_, b) in zip(first, second, strict=False):
            if isinstance(a, torch.Tensor) and a.shape == b.shape:
                untouched = ((bytes_of(a) == _FILLS[0]) & (bytes_of(b) == _FILLS[1])).all(1).view(a.shape)
                if untouched.any():
                    count = f"{int(untouched.sum())} of {a.numel()} elements"
                    return (
                        first,
                        second,
                        [*findings, f"output left unwritten: {name}{position(untouched)} ({count})"],
                    )
        return first, second, findings

    def disagreement(self, got: Outputs) -> str | None:
        usable = [outcome for outcome in self.expected if not isinstance(outcome, Exception)]
        differences = [self.first_difference(got, outcome) for outcome in usable]
        return (
            f"the reference raised {self.expected[-1]!r}"
            if not usable
            else differences[0]
            if all(differences)
            else None
        )

    def kernel_findings(self, schedule: Schedule = _ALONE) -> Iterator[str]:
        first, second, findings = self.two_runs(schedule)
        self.progress.at()
        yield from findings
        if any(finding.startswith("output left") for finding in findings):
            return
        if self.compares and (difference := self.disagreement(first)):
            yield f"disagrees with reference: {difference}"
        elif self.compares and not self.own and (habit := rounding.problem(first, self.expected)):
            yield f"wrong rounding: {habit}"
        elif self.target.aligns and not self.compares:
            self.first_outputs = self.first_outputs or first
            if difference := self.first_difference(first, self.first_outputs):
                yield f"race: the results change with the order of threads: {difference}"
        elif (difference := self.first_difference(second, first)) and (
            self.disagreement(second)
            if self.compares
            else not any(tag.startswith("nondeterministic") for tag in self.definition.tags)
        ):
            if self.first_difference(self.guarded_run(_FILLS[1])[0], first):
                yield f"reads what it never wrote: with other bytes in results and scratch, {difference}"
            else:
                kind = "race" if schedule.order == IN_LOCKSTEP else "depends on the threads"
                yield f"{kind}: {schedule}, {difference}"

    def host_findings(self) -> Iterator[str]:
        """With no reference, a host is held against the same kernel in PyTorch."""
        got, wanted = (self.outputs(call, self.inputs.copies(False)) for call in (self.call, self.call_here))
        # PyTorch returns a dtype as its number.
        wanted = [
            a if isinstance(a[1], torch.dtype) else b for a, b in zip(got, wanted, strict=False)
        ] + wanted[len(got) :]
        if difference := self.first_difference(got, wanted):
            yield f"disagrees with PyTorch: {difference}"

    def reference_refuses(self) -> bool:
        return bool(self.definition.reference) and all(
            isinstance(outcome, Exception) for outcome in self.expected
        )

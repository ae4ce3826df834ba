"""The checks made on one operator with one set of inputs. Each finding is a line that names its kind."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ferrule._check import memory
from ferrule._check.inputs import Inputs, bytes_of, draw_case, is_inexact, widened
from ferrule._check.progress import Progress
from ferrule._check.targets import CURRENT_TIER, Fault, Target, Untried
from ferrule._torch import bridge, private
from ferrule._torch.definition import Definition
from ferrule._torch.fake import untraceable
from ferrule._torch.operator import Operator
from ferrule._torch.signature import map_tensors, tensors

_FILLS = (0xFF, 0x4B)
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}

LOOSE = 0.02  # the least tolerance where inputs are chosen to be hard
IN_LOCKSTEP = 2
GRADIENT = "the gradient of "
_MEASURED_CASES = 12
_NOISE = 1e-12  # what cancellation may leave of ordinary numbers in float64

Outputs = list[tuple[str, Any]]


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


def _position(mask: torch.Tensor) -> list[int]:
    return mask.nonzero()[0].tolist()


def _typical(values: torch.Tensor) -> float:
    sizes = widened(values.detach()).abs().nan_to_num(0, 0)
    return sizes.square().mean().sqrt().item() if sizes.numel() else 0


# For an operator's outputs or its gradients, the largest typical size of each over some fixed cases.
_usual_sizes: dict[tuple[Definition, bool], dict[str, float]] = {}


class Examination:
    def __init__(
        self,
        op: Operator,
        entry: dict[str, Any],
        inputs: Inputs,
        target: Target = CURRENT_TIER,
        progress: Progress | None = None,
        reference_bytes: int | None = None,
    ) -> None:
        self.reference_bytes = reference_bytes
        self.op, self.entry, self.inputs, self.target = op, entry, inputs, target
        self.first_outputs: Outputs | None = None
        self.in_graph: list[bool] = []  # for each output: one whose gradient no formula names is not
        self.definition = op.definition
        self.signature, self.progress = op.definition.signature, progress or Progress()
        self.compares = bool(op.definition.reference and op.definition.backends)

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

    def measured(self, of_gradients: bool) -> Iterator[tuple[str, float]]:
        """The typical size of each output or gradient, where that is more than rounding has left."""
        function = self.call_reference if self.definition.reference else self.call
        wide, own = (
            self.gradients(function, widen)
            if of_gradients
            else self.outputs(function, self.inputs.copies(widen))
            for widen in (bool(self.definition.reference), False)
        )
        for (name, a), (_, b) in zip(wide, own, strict=True):
            if isinstance(a, torch.Tensor) and is_inexact(a) and a.dtype != torch.float4_e2m1fn_x2:
                size = _typical(a)
                if size > _NOISE or (a.dtype != b.dtype and _typical(a - widened(b)) < size / 10):
                    yield name.partition("[")[0], size

    def usual_size(self, name: str) -> float:
        """One case's values may be small only by cancellation, so others tell how large the terms are."""
        of_gradients = name.startswith(GRADIENT)
        key = self.definition, of_gradients
        if key not in _usual_sizes:
            sizes = _usual_sizes[key] = {}
            for number in range(len(self.entry["samples"]), len(self.entry["samples"]) + _MEASURED_CASES):
                with contextlib.suppress(Exception, memory.TooLarge):
                    inputs = draw_case(self.entry, 0, number)[1]
                    other = Examination(
                        self.op, self.entry, inputs, self.target, None, memory.FOR_A_REFERENCE
                    )
                    other.in_graph = self.in_graph
                    for found, size in other.measured(of_gradients):
                        sizes[found] = max(size, sizes.get(found, 0))
        if usual := _usual_sizes[key].get(name.partition("[")[0]):
            return min(4 * usual, 1)
        self.progress.gap(f"small errors in {name}, which is near zero in every case")
        return 1

    def wrong(
        self, name: str, got: torch.Tensor, wanted: torch.Tensor, slack: float = 1, floor: float = 0
    ) -> torch.Tensor:
        chosen = self.entry["tolerance"]
        default = _TOLERANCES.get(got.dtype, 0.13 * got.is_floating_point())
        rtol, atol = (
            chosen.get(str(got.dtype).removeprefix("torch."))
            or (default and chosen.get("any"))
            or (default, default)
        )
        if got.dtype == torch.float4_e2m1fn_x2:  # which PyTorch cannot convert
            return got.view(torch.uint8) != wanted.view(torch.uint8)
        if not is_inexact(got):
            return (got.long() - wanted.long()).abs() > atol
        floor = max(floor, default if slack > 1 else 0)  # a gradient is rounded, however exact the operator
        rtol, atol, tiny = max(rtol, floor), max(atol, floor), torch.finfo(got.dtype).tiny
        got = widened(got.detach())
        wanted = wanted.detach().to(got.dtype)

        def far(scale: float) -> torch.Tensor:
            return ~torch.isclose(got, wanted, slack * rtol, slack * atol * max(scale, tiny), equal_nan=True)

        # A long sum's error follows the size of its terms, not of a result that happens to be small.
        typical = _typical(wanted)
        wrong = far(typical)
        is_telling = slack == 1 and not floor and got.numel() >= 16 and typical > _NOISE
        if is_telling or typical >= 1 or torch.equal(wrong, far(1)):
            return wrong
        return far(max(typical, self.usual_size(name)))

    def difference(
        self, name: str, got: Any, wanted: Any, slack: float = 1, wrong: torch.Tensor | None = None
    ) -> str | None:
        if isinstance(got, float) and isinstance(wanted, float | int | torch.Tensor):
            got, wanted = torch.tensor(got), torch.as_tensor(wanted, dtype=torch.float64)
        if not isinstance(got, torch.Tensor) or not isinstance(wanted, torch.Tensor):
            return (
                None
                if not tensors([got, wanted]) and got == wanted
                else f"{name} is {got!r}, expected {wanted!r}"
            )
        if got.shape != wanted.shape:
            return f"{name} has sizes {list(got.shape)}, expected {list(wanted.shape)}"
        wrong = self.wrong(name, got, wanted, slack) if wrong is None else wrong
        if not wrong.any():
            return None
        at = tuple(_position(wrong))
        a, b = (
            (t.view(torch.uint8) if t.dtype == torch.float4_e2m1fn_x2 else t)[at].item()
            for t in (got, wanted)
        )
        return f"{name}{list(at)} is {a:.9g}, expected {b:.9g} ({int(wrong.sum())} of {wrong.numel()} differ)"

    def first_difference(self, got: Outputs, wanted: Outputs, slack: float = 1) -> str | None:
        if len(got) != len(wanted):
            return f"there are {len(got)} results, expected {len(wanted)}"
        return next(
            filter(
                None,
                (self.difference(name, a, b, slack) for (name, a), (_, b) in zip(got, wanted, strict=True)),
            ),
            None,
        )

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
    ) -> tuple[Outputs, int]:
        """And how many allocations it wrote beside."""
        bridge.lib.fr_torch_schedule(*schedule)
        bridge.lib.fr_torch_guard(fill)
        try:
            outputs = self.outputs(self.call, values)
        except RuntimeError as error:
            raise Refused(str(error)) from None
        finally:
            overruns = bridge.lib.fr_torch_guard(-1)
        return outputs, overruns

    def guarded_run(self, fill: int = _FILLS[0], schedule: Schedule = _ALONE) -> tuple[Outputs, list[str]]:
        outputs, overruns = self.guarded_call(self.inputs.restore(), fill, schedule)
        findings = [
            "write out of bounds: memory beside a result, a copied argument or scratch changed"
        ] * bool(overruns)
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
                        [*findings, f"output left unwritten: {name}{_position(untouched)} ({count})"],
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

    def fake_findings(self) -> Iterator[str]:
        if untraceable(self.definition):
            return
        real = self.outputs(self.call, self.inputs.restore())
        try:
            with private.fake_tensor_mode() as mode:
                fake = self.outputs(
                    self.call_here, [map_tensors(mode.from_tensor, value) for value in self.inputs.values]
                )
        except Exception as error:
            yield f"fake differs from real: the fake raised {error!r}"
            return
        if len(real) != len(fake):
            yield f"fake differs from real: it has {len(fake)} results, and the kernel {len(real)}"
        for (name, a), (_, b) in zip(real, fake, strict=False):
            if not _same_geometry(a, b):
                yield (
                    f"fake differs from real: {name} is {_geometry(b)} in the fake, and {_geometry(a)} from "
                    "the kernel"
                )

    def project(self, outputs: Outputs) -> torch.Tensor:
        """A fixed random sum of the outputs in the graph. Its weights are exact in every float format."""
        generator = torch.Generator().manual_seed(0)
        loss = torch.zeros((), dtype=torch.float64)
        for (_, value), counts in zip(outputs, self.in_graph, strict=False):
            if counts:
                parts = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
                loss = (
                    loss + (parts.double() * torch.randint(-8, 9, parts.shape, generator=generator) / 4).sum()
                )
        return loss

    def gradients(self, function: Callable[[list[Any]], Any], widen: bool) -> Outputs:
        names = self.target.differentiated(self.definition)
        pairs = list(zip(self.signature.arguments, self.inputs.copies(widen), strict=True))
        leaves = [
            (GRADIENT + p.name, t.requires_grad_())
            for p, value in pairs
            if p.name in names
            for t in tensors(value)
            if is_inexact(t)
        ]
        outputs = self.outputs(
            function, [map_tensors(torch.clone, value) if p.written else value for p, value in pairs]
        )
        if function == self.call:
            self.in_graph = [
                isinstance(value, torch.Tensor)
                and value.requires_grad
                and name.partition("[")[0] not in self.definition.unnamed
                for name, value in outputs
            ]
        loss = self.project(outputs)
        if not loss.requires_grad:
            return [(name, torch.zeros_like(leaf)) for name, leaf in leaves]
        with self.progress.running("kernel") if function == self.call else self.running_reference():
            grads = torch.autograd.grad(loss, [leaf for _, leaf in leaves], materialize_grads=True)
        return [(name, grad) for (name, _), grad in zip(leaves, grads, strict=True)]

    def slope_mismatch(self, got: Outputs) -> str | None:
        """With no reference, each gradient is held against the kernel's own slope in a random direction."""
        generator = torch.Generator().manual_seed(1)
        for (name, grad), placed in zip(got, self.differentiable(), strict=True):
            if grad.dtype.to_real().itemsize < 4 or grad.numel() == 0:
                continue
            direction = torch.randn(grad.shape, generator=generator, dtype=grad.dtype)
            step, losses = 1e-3 if grad.dtype.to_real() == torch.float32 else 1e-6, []
            for sign in (1, -1, 0):
                values = self.inputs.restore()
                placed.tensor.add_(direction, alpha=sign * step)
                losses.append(self.project(self.outputs(self.call, values)).item())
            slope = (losses[0] - losses[1]) / (2 * step)
            claimed = (widened(grad).conj() * direction).sum().real.item()
            kink = abs(losses[0] + losses[1] - 2 * losses[2]) / step
            excess = (abs(slope - claimed) - 2 * kink) / 0.05
            # The outputs' rounding blurs a slope.
            if excess > max(abs(slope), widened(grad).norm().item()) and excess > 0.1 * self.output_size():
                return f"along a random direction the slope is {slope:.6g}, but {name} gives {claimed:.6g}"
            self.progress.covers(name)
        return None

    def output_size(self) -> float:
        outputs = zip(self.outputs(self.call, self.inputs.restore()), self.in_graph, strict=False)
        return max((self.usual_size(name) for (name, _), counts in outputs if counts), default=1)

    def differentiable(self) -> list[Any]:
        names = self.target.differentiated(self.definition)
        return [placed for placed in self.inputs.placed if placed.name in names and is_inexact(placed.tensor)]

    def gradient_findings(self) -> Iterator[str]:
        if not self.differentiable():
            return
        try:
            got = self.gradients(self.call, False)
        except (Fault, Untried):
            raise
        except Exception as error:
            yield f"wrong gradient: backward raised {error!r}"
            return
        if not self.definition.reference:
            problem = self.slope_mismatch(got)
        else:
            # A gradient is no more exact than the least exact tensor that went into it.
            floats = [t.dtype.to_real() for t in tensors(self.inputs.values) if t.dtype in _TOLERANCES]
            coarsest = max(floats, key=_TOLERANCES.__getitem__, default=torch.float32)
            paired = torch.promote_types(coarsest, torch.complex64)
            got = [(name, grad.to(paired if grad.is_complex() else coarsest)) for name, grad in got]
            problem = self.first_difference(got, self.gradients(self.call_reference, True), 4)
            self.progress.covers(*(name for name, grad in got if grad.numel()))
            if problem:
                # As for results: how PyTorch's own BLAS rounds the reference is no fault of the operator.
                with contextlib.suppress(RuntimeError):
                    if not self.first_difference(got, self.gradients(self.call_reference, False), 4):
                        return
        if problem:
            yield f"wrong gradient: {problem}"


def _geometry(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} with strides {list(value.stride())}"


def _same_geometry(real: Any, fake: Any) -> bool:
    if not isinstance(real, torch.Tensor) or not isinstance(fake, torch.Tensor):
        return not tensors([real, fake]) and (private.hint(fake) is None or real == fake)
    if real.dtype != fake.dtype or real.ndim != fake.ndim:
        return False
    pairs = list(zip(real.shape, fake.shape, strict=True))
    pairs += [
        (a, b)
        for n, a, b in zip(real.shape, real.stride(), fake.stride(), strict=True)
        if n > 1 and real.numel()
    ]
    return all(private.hint(b) in (None, a) for a, b in pairs)

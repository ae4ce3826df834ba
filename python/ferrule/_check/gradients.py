"""First and second gradients, against autograd through the reference."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ferrule._check.compare import TOLERANCES, Outputs, typical
from ferrule._check.inputs import Placed, as_real, is_inexact, widened
from ferrule._check.targets import Call, Fault, Untried
from ferrule._check.yardstick import Yardstick
from ferrule._torch.signature import map_tensors, tensors

if TYPE_CHECKING:
    from ferrule._check.examine import Examination
    from ferrule._check.subject import Subject

GRADIENT = "the gradient of "


def _names(examination: Examination) -> set[str]:
    meant = examination.entry.get("surrogate_gradients", ())
    return examination.target.differentiated(examination.definition) - {*meant}


def differentiable(examination: Examination) -> list[Placed]:
    names = _names(examination)
    return [
        placed for placed in examination.inputs.placed if placed.name in names and is_inexact(placed.tensor)
    ]


def are_own(subject: Subject) -> bool:
    """Whether there is a reference, and a formula that is not that reference."""
    definition = subject.op.definition
    return bool(definition.reference) and any(formula.function for formula in definition.formulas)


def _weights(like: Tensor, generator: torch.Generator) -> Tensor:
    """They are exact in every float format."""
    return torch.randint(-8, 9, as_real(like).shape, generator=generator, dtype=torch.float64) / 4


def _projected(examination: Examination, outputs: Outputs, leaves: Outputs | None = None) -> Tensor:
    """A fixed random sum of the outputs in the graph. Its weights join `leaves`."""
    generator, loss = torch.Generator().manual_seed(0), torch.zeros((), dtype=torch.float64)
    for (name, value), counts in zip(outputs, examination.in_graph, strict=False):
        if counts and examination.own:  # a sum that neither order nor sign changes
            loss = loss + (1 + as_real(value).double().square()).sqrt().sum()
        elif counts:
            weights = _weights(value, generator)
            if leaves is not None:
                leaves.append((f"the gradient that reaches {name}", weights.requires_grad_()))
            loss = loss + (as_real(value).double() * weights).sum()
    return loss


def _forward(examination: Examination, function: Call, values: list[Any]) -> tuple[Outputs, Outputs]:
    """The leaves and the outputs."""
    names, pairs = _names(examination), list(zip(examination.signature.arguments, values, strict=True))
    leaves = [
        (p.name, t.requires_grad_())
        for p, value in pairs
        if p.name in names
        for t in tensors(value)
        if is_inexact(t)
    ]
    outputs = examination.outputs(
        function, [map_tensors(torch.clone, value) if p.written else value for p, value in pairs]
    )
    if function == examination.call:
        examination.in_graph = [
            isinstance(value, Tensor)
            and value.requires_grad
            and name.partition("[")[0] not in examination.definition.unnamed
            for name, value in outputs
        ]
    return leaves, outputs


def _backward(
    examination: Examination, function: Call, loss: Tensor, leaves: Outputs, again: bool = False
) -> Outputs:
    if not loss.requires_grad:
        return [(name, torch.zeros_like(leaf)) for name, leaf in leaves]
    is_kernel = function == examination.call
    with examination.progress.running("kernel") if is_kernel else examination.running_reference():
        grads = torch.autograd.grad(
            loss, [leaf for _, leaf in leaves], create_graph=again, materialize_grads=True
        )
    return [(name, grad) for (name, _), grad in zip(leaves, grads, strict=True)]


def first(examination: Examination, function: Call, values: list[Any]) -> Outputs:
    leaves, outputs = _forward(examination, function, values)
    grads = _backward(examination, function, _projected(examination, outputs), leaves)
    return [(GRADIENT + name, grad) for name, grad in grads]


def _second(examination: Examination, function: Call, values: list[Any]) -> Outputs:
    """Of a fixed random sum of the first gradients."""
    leaves, outputs = _forward(examination, function, values)
    every, generator = list(leaves), torch.Generator().manual_seed(1)
    grads = _backward(examination, function, _projected(examination, outputs, every), leaves, True)
    loss = torch.stack(
        [(as_real(grad).double() * _weights(grad, generator)).sum() for _, grad in grads]
    ).sum()
    return [(f"by {name}", grad) for name, grad in _backward(examination, function, loss, every)]


def of_kernel(
    examination: Examination, take: Callable[[Examination, Call, list[Any]], Outputs] = first
) -> Outputs:
    """A gradient is no more exact than the least exact tensor that went into it."""
    got = take(examination, examination.call, examination.inputs.copies(False))
    floats = [t.dtype.to_real() for t in tensors(examination.inputs.values) if t.dtype in TOLERANCES]
    coarsest = max(floats, key=TOLERANCES.__getitem__, default=torch.float32)
    paired = torch.promote_types(coarsest, torch.complex64)
    return [(name, grad.to(paired if grad.is_complex() else coarsest)) for name, grad in got]


def _slope_mismatch(examination: Examination, got: Outputs) -> str | None:
    """With no reference, each gradient is held against the kernel's own slope in a random direction."""
    generator = torch.Generator().manual_seed(1)

    def output_size() -> float:
        outputs = examination.outputs(examination.call, examination.inputs.restore())
        pairs = zip(outputs, examination.in_graph, strict=False)
        return max((examination.usual_size(name) for (name, _), counts in pairs if counts), default=1)

    for (name, grad), placed in zip(got, differentiable(examination), strict=True):
        if grad.dtype.to_real().itemsize < 4 or grad.numel() == 0:
            continue
        direction = torch.randn(grad.shape, generator=generator, dtype=grad.dtype)
        step, losses = 1e-3 if grad.dtype.to_real() == torch.float32 else 1e-6, []
        for sign in (1, -1, 0):
            values = examination.inputs.restore()
            placed.tensor.add_(direction, alpha=sign * step)
            losses.append(_projected(examination, examination.outputs(examination.call, values)).item())
        slope = (losses[0] - losses[1]) / (2 * step)
        claimed = (widened(grad).conj() * direction).sum().real.item()
        kink = abs(losses[0] + losses[1] - 2 * losses[2]) / step
        excess = (abs(slope - claimed) - 2 * kink) / 0.05
        # The outputs' rounding blurs a slope.
        if excess > max(abs(slope), widened(grad).norm().item()) and excess > 0.1 * output_size():
            return f"along a random direction the slope is {slope:.6g}, but {name} gives {claimed:.6g}"
        examination.progress.covers(name)
    return None


def _mismatch(examination: Examination, got: Outputs) -> str | None:
    def against(widen: bool) -> str | None:
        wanted = first(examination, examination.call_reference, examination.inputs.copies(widen))
        return examination.first_of_pairs(got, wanted, 4)

    examination.progress.covers(*(name for name, grad in got if grad.numel()))
    if problem := against(True):
        # As for results: how PyTorch's own BLAS rounds the reference is no fault of the operator.
        with contextlib.suppress(RuntimeError):
            problem = against(False) and problem
    # Among thousands of rows, one may be so ill-conditioned that both are off.
    if problem and all(grad.dtype.to_real().itemsize > 2 for _, grad in got):
        compute = functools.partial(first, examination, examination.call_reference)
        return Yardstick(examination, compute).problem(got) and problem
    return problem


def findings(examination: Examination) -> Iterator[str]:
    if not differentiable(examination):
        return
    has_reference, values = examination.definition.reference, examination.inputs.copies(False)
    try:
        got = of_kernel(examination) if has_reference else first(examination, examination.call, values)
    except (Fault, Untried):
        raise
    except Exception as error:
        yield f"wrong gradient: backward raised {error!r}"
        return
    if problem := (_mismatch if has_reference else _slope_mismatch)(examination, got):
        yield f"wrong gradient: {problem}"


def hard_problem(examination: Examination, is_relative: bool = False) -> str | None:
    """For inputs at which the reference's own gradient may be inexact."""
    if not differentiable(examination):
        return None
    try:
        got = of_kernel(examination)
    except RuntimeError:
        return None
    compute = functools.partial(first, examination, examination.call_reference)
    return Yardstick(examination, compute).problem(got, is_relative)


def _second_problem(examination: Examination) -> str | None:
    if not differentiable(examination):
        return None
    try:
        got = of_kernel(examination, _second)
    except RuntimeError:  # to have none is no fault
        return None
    yardstick = Yardstick(examination, functools.partial(_second, examination, examination.call_reference))
    if not yardstick.wanted:
        return None
    examination.progress.covers("second gradients")
    # One that is zero has the rounding errors of the first, whose size is among these.
    problem = yardstick.problem(got, scale=max(typical(value) for _, value in yardstick.wanted) / 16)
    return problem and f"wrong second gradient: of a random sum of the gradients, the derivative {problem}"


def second_findings(subject: Subject, number: int) -> Iterator[str]:
    if not are_own(subject):
        return
    subject.seeks("second gradients")
    if not subject.op.definition.compare and not subject.entry.get("surrogate_gradients"):
        yield from subject.confirmed(subject.small(f"second {number}", number), _second_problem)

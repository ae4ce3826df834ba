"""The Autograd kernel of every declared operator: it differentiates, or it raises."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule._runtime import abi
from ferrule._torch import encoding, intermediates, private
from ferrule._torch.definition import Definition, Formula
from ferrule._torch.derivatives import Derivatives, Named, has_fractions, tangent_like
from ferrule._torch.signature import apart_from, map_tensors, storages, tensors
from ferrule._torch.snapshot import snapshot

_Run = Callable[[list[Any]], Any]
_local = threading.local()


class _Slot:
    """Marks a tensor's place in a value whose tensors autograd holds."""


def _hollow(value: Any) -> Any:
    return map_tensors(lambda _: _Slot, value)


def _fill(value: Any, source: Iterator[Any]) -> Any:
    if isinstance(value, list):
        return [_fill(item, source) for item in value]
    return next(source) if value is _Slot else value


@contextlib.contextmanager
def _transforming(is_on: bool) -> Iterator[None]:
    """Tells the calls that this one makes that they are part of a transform, wherever PyTorch no longer
    shows it."""
    outer = getattr(_local, "is_transforming", False)
    _local.is_transforming = outer or is_on
    try:
        yield
    finally:
        _local.is_transforming = outer


def _is_transforming() -> bool:
    return private.transforms_active() or getattr(_local, "is_transforming", False)


def _with_tangents(arguments: Named) -> list[str]:
    return [
        name
        for name, value in (arguments.items() if private.in_dual_level() else ())
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors(value))
    ]


def _lacks_formula(definition: Definition, name: str) -> RuntimeError:
    return RuntimeError(
        f"{definition.signature.label}: {name} requires grad, but the operator has no backward formula for "
        "it. "
        f"Call it under torch.no_grad(), detach {name}, or add a `backward` to its declaration."
    )


def _can_use_reference(definition: Definition) -> bool:
    return bool(
        definition.has_contract and definition.reference and "nondeterministic_seeded" not in definition.tags
    )


def _formulas_for(definition: Definition, names: Sequence[str]) -> list[Formula]:
    """An input that has none gets the reference, or one that raises. torch.func records everything that
    backward
    does, whether or not anything will differentiate that, so the refusal cannot come sooner."""
    formulas = [f for f in definition.formulas if not set(f.inputs).isdisjoint(names)]
    others = tuple(name for name in names if not any(name in f.inputs for f in formulas))

    def refuse() -> None:
        raise _lacks_formula(definition, others[0])

    return formulas + [Formula(others, (), None if _can_use_reference(definition) else refuse)] * bool(others)


class _Call:
    """One differentiable call. After `forward` it refers to no tensor, so the graph alone keeps them."""

    def __init__(self, definition: Definition, values: list[Any], run: _Run) -> None:
        self.definition, self.run = definition, run
        signature = definition.signature
        self.arguments = {p.name: value for p, value in zip(signature.arguments, values, strict=True)}
        self.overwritten = [p.name for p in signature.arguments if p.written]
        self.results = {
            i: p.name for i, p in enumerate(signature.results) if p.holds_tensors and not p.returns_argument
        }
        self.has_one_output = len(self.overwritten) + len(self.results) == 1
        # A written tensor that no formula concerns, such as a running mean, stays outside the graph.
        self.written = [name for name in self.overwritten if self.is_differentiable(name)]
        # Autograd takes a view that is written in place to be the first input.
        self.order = self.written + [
            p.name for p in signature.arguments if p.holds_tensors and p.name not in self.written
        ]
        wanted = [name for name in self.order if private.needs_grad(tuple(tensors(self.arguments[name])), {})]
        self.formulas, self.dual = _formulas_for(definition, wanted), _with_tangents(self.arguments)
        self.uses = {name for f in self.formulas for name in (f.uses if f.function else self.arguments)}
        if self.dual:
            self.uses |= {
                *self.arguments,
                *(name for f in definition.formulas + definition.tangents for name in f.uses),
            }
        self.is_transformed, self.grad_enabled = (
            bool(self.dual) or _is_transforming(),
            torch.is_grad_enabled(),
        )
        self.intermediates = [
            name for name in self.results.values() if name in self.uses and not self.is_differentiable(name)
        ]
        if self.intermediates and not any(map(private.may_be_differentiated_twice, tensors(values))):
            self.intermediates = []
        if self.intermediates and self.is_transformed:
            self.uses |= {*self.arguments}
        # A tracer would take a write inside the Function for one under no_grad, and drop its gradient.
        written = tensors([self.arguments[name] for name in self.written])
        self.in_place = (
            len(written) == 1 and not self.results and private.is_real(written[0]) and not self.dual
        )
        self.complex = [t.is_complex() for t in tensors([self.arguments[name] for name in self.order])]

    def gradient_name(self, output: str) -> str:
        return "grad" if self.has_one_output else f"grad_{output}"

    def is_differentiable(self, output: str) -> bool:
        formulas = self.definition.formulas
        return not formulas or any(
            not f.function or not f.uses or output in f.inputs or self.gradient_name(output) in f.uses
            for f in formulas
        )

    def refuse_leaves(self) -> None:
        for name in self.written:
            for tensor in tensors(self.arguments[name]):
                base = private.view_base(tensor)
                if self.grad_enabled and tensor.requires_grad and (tensor if base is None else base).is_leaf:
                    label = self.definition.signature.label
                    raise RuntimeError(
                        f"{label}: {name} is written in place, but it is a leaf that requires grad, or a "
                        "view of one"
                    )
                self.in_place &= base is None or private.is_ordinary_view(tensor)

    def inputs_to_save(self) -> dict[str, Any]:
        """The arguments that the formulas use. Those that the call will overwrite are cloned."""
        written = storages([self.arguments[name] for name in self.overwritten])
        copy = torch.clone if self.is_transformed else snapshot
        saved = {
            name: apart_from(written, value, copy)
            for name, value in self.arguments.items()
            if name in self.uses
        }
        if self.definition.names:
            saved |= {
                name: value
                for name, value in self.definition.names(*self.arguments.values()).items()
                if name in self.uses
            }
        return saved

    def forward(self, ctx: Any, saved: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        arguments = self.arguments
        with contextlib.ExitStack() as stack:
            if private.transforms_active():
                stack.enter_context(private.recording_below(self.grad_enabled))
                stack.enter_context(_transforming(True))
            if not self.in_place:
                arguments = arguments | {
                    name: map_tensors(torch.clone, arguments[name]) for name in self.written
                }
            returned = self.definition.signature.unpack(self.run(list(arguments.values())))
        outputs = {name: arguments[name] for name in self.written} | {
            name: returned[i] for i, name in self.results.items()
        }
        if self.in_place:
            ctx.mark_dirty(*tensors(list(outputs.values())))
        constants = [value for name, value in outputs.items() if not self.is_differentiable(name)]
        ctx.mark_non_differentiable(*tensors(constants))
        afterwards = {f"new_{name}": arguments[name] for name in self.overwritten}
        afterwards |= {name: returned[i] for i, name in self.results.items()}
        saved = {name: value for name, value in afterwards.items() if name in self.uses} | saved
        self.intermediates = [n for n in self.intermediates if any(map(has_fractions, tensors(saved[n])))]
        ctx.save_for_backward(*tensors(list(saved.values())))
        if self.dual:
            ctx.save_for_forward(*tensors([*saved.values(), *outputs.values()]))
        self.saved = {name: _hollow(value) for name, value in saved.items()}
        self.outputs = {name: _hollow(value) for name, value in outputs.items()}
        self.returned = [_hollow(value) for value in returned]
        self.arguments = {name: _hollow(value) for name, value in self.arguments.items()}
        return tuple(tensors(list(outputs.values())))

    def derivatives(self, saved: Iterator[Any], grads: Sequence[torch.Tensor] = ()) -> Derivatives:
        scope = {name: _fill(value, saved) for name, value in self.saved.items()}
        found = Derivatives(self.definition, scope, {name: self.gradient_name(name) for name in self.outputs})
        if self.intermediates and (torch.is_grad_enabled() or private.in_dual_level()):
            # Where no argument is saved, the gradients are all that is in the graph.
            more = () if self.is_transformed else grads
            found.tie_to_arguments(
                self.intermediates, _can_use_reference(self.definition), self.is_transformed, more
            )
        return found

    def backward(self, ctx: Any, grads: tuple[torch.Tensor, ...]) -> list[Any]:
        derivatives, incoming = self.derivatives(iter(ctx.saved_tensors), grads), iter(grads)
        with _transforming(self.is_transformed):
            found = derivatives.gradients(
                self.formulas, {name: _fill(value, incoming) for name, value in self.outputs.items()}
            )
        flat = [
            grad
            for name in self.order
            for grad in derivatives.items(name, found.get(name), self.arguments[name])
        ]
        return [
            grad.real if isinstance(grad, torch.Tensor) and grad.is_complex() and not is_complex else grad
            for grad, is_complex in zip(flat, self.complex, strict=True)
        ]

    def derived_tangents(self, derivatives: Derivatives, tangents: Named, outputs: Named) -> Named:
        """The formulas come first, since they may differ from the reference on purpose."""
        routes = [_formulas_for(self.definition, self.dual)]
        routes += [[Formula(tuple(self.dual), (), None)]] * _can_use_reference(self.definition)
        for formulas in routes:
            try:
                return derivatives.transposed(formulas, {name: tangents[name] for name in self.dual}, outputs)
            except RuntimeError as error:
                cause = error
        raise NotImplementedError(
            f"{self.definition.signature.label}: {self.dual[0]} has a tangent, but the operator has no "
            "forward-mode "
            "derivative. Give it a `jvp`, a `reference`, or a `backward` that can be differentiated."
        ) from cause

    def jvp(self, primals: list[Any], given: list[Any]) -> tuple[Any, ...]:
        saved = iter(primals)
        derivatives, incoming = self.derivatives(saved), iter(given)
        outputs = {name: _fill(value, saved) for name, value in self.outputs.items()}
        tangents = {name: _fill(self.arguments[name], incoming) for name in self.order}
        for name in self.order:  # PyTorch gives zeros where there is no tangent, except for integers
            each = iter(tensors(derivatives.scope[name]))
            tangents[name] = _zeros_for_none(self.arguments[name], tangents[name], each)
        for name in self.written:  # the write will change these, and an outer transform may keep them
            tangents[name] = map_tensors(torch.clone, tangents[name])
        wanted = [
            n for n, v in outputs.items() if self.is_differentiable(n) and any(map(has_fractions, tensors(v)))
        ]
        found = derivatives.by_tangent_formulas(tangents)
        if not found.keys() >= {*wanted}:
            found = self.derived_tangents(derivatives, tangents, outputs) | found
        return tuple(
            tangent_like(output, tangent) if name in wanted and has_fractions(output) else None
            for name, value in outputs.items()
            for output, tangent in zip(
                tensors(value), derivatives.items(name, found.get(name), value), strict=True
            )
        )


def _zeros_for_none(places: Any, tangents: Any, primals: Iterator[torch.Tensor]) -> Any:
    if isinstance(places, list):
        return [_zeros_for_none(*pair, primals) for pair in zip(places, tangents, strict=True)]
    primal = next(primals) if places is _Slot else None
    return torch.zeros_like(primal) if primal is not None and tangents is None else tangents


@functools.cache
def _function_for(name: str) -> Callable[..., Any]:
    """A class for each operator, so that a grad_fn shows the operator's name."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.call, saved = inputs[-2:]
        return ctx.call.forward(ctx, saved)

    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        flat = ctx.call.backward(ctx, grads)
        return (
            *(grad if needed else None for grad, needed in zip(flat, ctx.needs_input_grad, strict=False)),
            None,
            None,
        )

    def jvp(ctx: Any, *tangents: Any) -> Any:
        with _transforming(True):
            return private.on_primals(ctx.call.jvp, ctx.saved_tensors, tangents)

    return private.applied_at_this_level(name, forward, backward, jvp)


def _obstacle(definition: Definition, values: list[Any]) -> RuntimeError | None:
    """Why the call cannot be differentiated."""
    signature = definition.signature
    given = {param.name: value for param, value in zip(signature.arguments, values, strict=True)}
    dual = _with_tangents(given)
    wanted = [name for name, value in given.items() if private.needs_grad(tuple(tensors(value)), {})]
    if (dual or wanted) and any(param.described for param in signature.arguments):
        return RuntimeError(
            f"{signature.label}: an argument requires grad, but calls with out= cannot be differentiated"
        )
    has_view = any(param.flags & abi.VIEW for param in signature.results)
    if dual and (
        has_view or not (definition.formulas or definition.tangents or _can_use_reference(definition))
    ):
        return NotImplementedError(
            f"{signature.label}: {dual[0]} has a tangent, but the operator has no forward-mode derivative"
        )
    lacking = [name for name in wanted if not any(name in f.inputs for f in definition.formulas)]
    return (
        _lacks_formula(definition, lacking[0]) if lacking and (has_view or not _is_transforming()) else None
    )


def _run_if_constant(definition: Definition, values: list[Any], run: _Run) -> list[Any] | None:
    """Integers have no gradient, so a call that gives nothing else needs no formula. None for any other."""
    signature = definition.signature
    outputs = tensors([value for p, value in zip(signature.arguments, values, strict=True) if p.written])
    new = [p for p in signature.results if p.holds_tensors and not p.returns_argument]
    if any(map(has_fractions, outputs)):
        return None
    if new and definition.describe and not definition.native.flags & abi.DATA_DEPENDENT:
        encoding.check_shapes(definition.native, signature.arguments, values)
        if any(map(has_fractions, definition.describe(torch.device("meta"), *definition.inputs(values)))):
            return None
        new = [p for p in new if not p.described]
    if new and outputs:  # only running it would tell, and a refusal must come before any write
        return None
    results = signature.unpack(run(values))
    return None if any(map(has_fractions, tensors(results))) else results


def differentiate(definition: Definition, values: list[Any], run: _Run) -> Any:
    signature = definition.signature
    if not any(p.written for p in signature.arguments) and not any(
        p.holds_tensors for p in signature.results
    ):
        return run(values)
    values = intermediates.detached_where_accounted_for(definition, values)
    if obstacle := _obstacle(definition, values):
        constants = _run_if_constant(definition, values, run)
        if constants is None:
            raise obstacle
        return signature.pack(constants)
    call = _Call(definition, values, run)
    if not call.dual and not private.needs_grad(tuple(values), {}):
        return run(values)
    call.refuse_leaves()
    given = call.arguments
    if definition.has_contract and (definition.names or (call.written and not call.in_place)):
        # The names need a contract that holds, and clones would hide an overlap.
        real = call.written and all(private.is_real(t) and t.is_cpu for t in tensors(values))
        (encoding.check_call if real else encoding.check_shapes)(
            definition.native, signature.arguments, values
        )
    function = _function_for(definition.name.replace("::", "_").replace(".", "_"))
    source = iter(function(*tensors([given[name] for name in call.order]), call, call.inputs_to_save()))
    for tensor in tensors([given[name] for name in call.written]):
        new = next(source)
        if not call.in_place:
            tensor.copy_(new)
    results = zip(signature.results, call.returned, strict=True)
    return signature.pack(
        [values[p.argument] if p.returns_argument else _fill(value, source) for p, value in results]
    )

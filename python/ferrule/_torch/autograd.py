"""The Autograd kernel of every declared operator: it differentiates, or it raises."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule._runtime import abi
from ferrule._torch import encoding, private
from ferrule._torch.definition import Definition, Formula
from ferrule._torch.signature import apart_from, map_tensors, storages, tensors
from ferrule._torch.unharmed import call_unharmed

_Run = Callable[[list[Any]], Any]


class _Slot:
    """Marks a tensor's place in a value whose tensors autograd holds."""


def _hollow(value: Any) -> Any:
    return map_tensors(lambda _: _Slot, value)


def _fill(value: Any, source: Iterator[Any]) -> Any:
    if isinstance(value, list):
        return [_fill(item, source) for item in value]
    return next(source) if value is _Slot else value


@contextlib.contextmanager
def _refusing_randomness(definition: Definition, grads: tuple[torch.Tensor, ...]) -> Iterator[None]:
    real = all(type(grad) is torch.Tensor for grad in grads)
    before = torch.get_rng_state() if real else None
    yield
    if before is not None and not torch.equal(before, torch.get_rng_state()):
        label = definition.signature.label
        raise RuntimeError(f"{label}: its reference draws random numbers, so backward cannot run it again")


def _without_autocast(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with private.autocast_off():
        return function(*args, **kwargs)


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
        wanted = [name for name in self.order if any(t.requires_grad for t in tensors(self.arguments[name]))]
        self.formulas = [f for f in definition.formulas if not set(f.inputs).isdisjoint(wanted)]
        self.uses = {name for f in self.formulas for name in (f.uses if f.function else self.arguments)}
        # A tracer would take a write inside the Function for one under no_grad, and drop its gradient.
        written = tensors([self.arguments[name] for name in self.written])
        self.in_place = len(written) == 1 and not self.results and private.is_real(written[0])
        self.complex = [t.is_complex() for t in tensors([self.arguments[name] for name in self.order])]

    def gradient_name(self, output: str) -> str:
        return "grad" if self.has_one_output else f"grad_{output}"

    def is_differentiable(self, output: str) -> bool:
        formulas = self.definition.formulas
        return any(
            not f.function or not f.uses or output in f.inputs or self.gradient_name(output) in f.uses
            for f in formulas
        )

    def refuse_leaves(self) -> None:
        for name in self.written:
            for tensor in tensors(self.arguments[name]):
                base = private.view_base(tensor)
                if tensor.requires_grad and (tensor if base is None else base).is_leaf:
                    label = self.definition.signature.label
                    raise RuntimeError(
                        f"{label}: {name} is written in place, but it is a leaf that requires grad, or a "
                        "view of one"
                    )
                self.in_place &= base is None or private.is_ordinary_view(tensor)

    def inputs_to_save(self) -> dict[str, Any]:
        """The arguments that the formulas use. Those that the call will overwrite are cloned."""
        written = storages([self.arguments[name] for name in self.overwritten])
        saved = {
            name: apart_from(written, value) for name, value in self.arguments.items() if name in self.uses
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
        if not self.in_place:
            arguments = arguments | {name: map_tensors(torch.clone, arguments[name]) for name in self.written}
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
        ctx.save_for_backward(*tensors(list(saved.values())))
        self.saved = {name: _hollow(value) for name, value in saved.items()}
        self.outputs = {name: _hollow(value) for name, value in outputs.items()}
        self.returned = [_hollow(value) for value in returned]
        self.arguments = {name: _hollow(value) for name, value in self.arguments.items()}
        return tuple(tensors(list(outputs.values())))

    def through_reference(
        self, formula: Formula, scope: dict[str, Any], grads: tuple[torch.Tensor, ...]
    ) -> list[Any]:
        assert self.definition.reference
        again = torch.is_grad_enabled()

        def traced(t: torch.Tensor) -> torch.Tensor:
            return t.view_as(t) if again and t.requires_grad else t.detach().requires_grad_(_has_fractions(t))

        with torch.enable_grad():
            inputs = {
                name: map_tensors(traced, scope[name]) if name in formula.inputs else scope[name]
                for name in self.arguments
            }
            values = inputs | {name: map_tensors(torch.clone, inputs[name]) for name in self.written}
            with _refusing_randomness(self.definition, grads):
                returned = self.definition.call(self.definition.reference, list(values.values()))
        results = self.definition.signature.unpack(returned) if self.results else []
        outputs = tensors([[values[name] for name in self.written], [results[i] for i in self.results]])
        pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
        leaves = tensors([inputs[name] for name in formula.inputs])
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not pairs:
            raise RuntimeError(
                f"{self.definition.signature.label}: autograd cannot differentiate its reference"
            )
        found = iter(
            _without_autocast(
                torch.autograd.grad,
                [o for o, _ in pairs],
                wanted,
                [g for _, g in pairs],
                create_graph=again,
                materialize_grads=True,
            )
        )
        source = iter([next(found) if leaf.requires_grad else None for leaf in leaves])
        return [_fill(self.arguments[name], source) for name in formula.inputs]

    def through_formula(self, formula: Formula, scope: dict[str, Any]) -> list[Any]:
        assert formula.function
        result = call_unharmed(formula.function, [scope[name] for name in formula.uses])
        return self.definition.signature.unpack(result, len(formula.inputs))

    def backward(self, ctx: Any, grads: tuple[torch.Tensor, ...]) -> list[Any]:
        saved, incoming = iter(ctx.saved_tensors), iter(grads)
        scope = {name: _fill(value, saved) for name, value in self.saved.items()}
        for name, value in self.outputs.items():
            scope[self.gradient_name(name)] = _fill(value, incoming)
        found: dict[str, Any] = {}
        for formula in self.formulas:
            results = (
                self.through_formula(formula, scope)
                if formula.function
                else self.through_reference(formula, scope, grads)
            )
            found |= zip(formula.inputs, results, strict=True)
        flat: list[Any] = []
        for name in self.order:
            places, grad = self.arguments[name], found.get(name)
            if not isinstance(places, list):
                flat += [grad] if places is _Slot else []
            elif grad is not None and len(grad) != len(places):
                raise RuntimeError(
                    f"{self.definition.signature.label}: {name} has {len(places)} tensors, but its formula "
                    f"gave {len(grad)} gradients"
                )
            else:
                flat += [
                    None if grad is None else grad[i] for i, place in enumerate(places) if place is _Slot
                ]
        return [
            grad.real if isinstance(grad, torch.Tensor) and grad.is_complex() and not is_complex else grad
            for grad, is_complex in zip(flat, self.complex, strict=True)
        ]


@functools.cache
def _function_for(name: str) -> Any:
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

    return type(
        name,
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )


def _has_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _obstacle(definition: Definition, values: list[Any]) -> tuple[type[RuntimeError], str] | None:
    """Why the call cannot be differentiated."""
    signature = definition.signature
    given = {param.name: tensors(value) for param, value in zip(signature.arguments, values, strict=True)}
    for name, held in given.items() if private.in_dual_level() else ():
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in held):
            return NotImplementedError, (
                f"{name} has a tangent, but the operator has no forward-mode derivative"
            )
    if not private.needs_grad(tuple(values), {}):
        return None
    if any(param.described for param in signature.arguments):
        return RuntimeError, ("an argument requires grad, but calls with out= cannot be differentiated")
    if private.transforms_active():
        return RuntimeError, ("torch.func cannot differentiate this operator; use torch.autograd.grad")
    for name, held in given.items():
        if any(t.requires_grad for t in held) and not any(name in f.inputs for f in definition.formulas):
            return RuntimeError, (
                f"{name} requires grad, but the operator has no backward formula for it. "
                f"Call it under torch.no_grad(), detach {name}, or add a `backward` to its declaration."
            )
    return None


def _run_if_constant(definition: Definition, values: list[Any], run: _Run) -> list[Any] | None:
    """Integers have no gradient, so a call that gives nothing else needs no formula. None for any other."""
    signature = definition.signature
    outputs = tensors([value for p, value in zip(signature.arguments, values, strict=True) if p.written])
    new = [p for p in signature.results if p.holds_tensors and not p.returns_argument]
    if any(map(_has_fractions, outputs)):
        return None
    if new and definition.describe and not definition.native.flags & abi.DATA_DEPENDENT:
        encoding.check_shapes(definition.native, signature.arguments, values)
        if any(map(_has_fractions, definition.describe(torch.device("meta"), *definition.inputs(values)))):
            return None
        new = [p for p in new if not p.described]
    if new and outputs:  # only running it would tell, and a refusal must come before any write
        return None
    results = signature.unpack(run(values))
    return None if any(map(_has_fractions, tensors(results))) else results


def differentiate(definition: Definition, values: list[Any], run: _Run) -> Any:
    signature = definition.signature
    if not any(p.written for p in signature.arguments) and not any(
        p.holds_tensors for p in signature.results
    ):
        return run(values)
    if obstacle := _obstacle(definition, values):
        constants = _run_if_constant(definition, values, run)
        if constants is None:
            raise obstacle[0](f"{signature.label}: {obstacle[1]}")
        return signature.pack(constants)
    if not private.needs_grad(tuple(values), {}):
        return run(values)
    call = _Call(definition, values, run)
    call.refuse_leaves()
    given = call.arguments
    if definition.has_contract and (definition.names or (call.written and not call.in_place)):
        # The names need a contract that holds, and clones would hide an overlap.
        real = call.written and all(private.is_real(t) and t.is_cpu for t in tensors(values))
        (encoding.check_call if real else encoding.check_shapes)(
            definition.native, signature.arguments, values
        )
    function = _function_for(definition.name.replace("::", "_").replace(".", "_"))
    source = iter(function.apply(*tensors([given[name] for name in call.order]), call, call.inputs_to_save()))
    for tensor in tensors([given[name] for name in call.written]):
        new = next(source)
        if not call.in_place:
            tensor.copy_(new)
    results = zip(signature.results, call.returned, strict=True)
    return signature.pack(
        [values[p.argument] if p.returns_argument else _fill(value, source) for p, value in results]
    )

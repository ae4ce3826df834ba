"""The Autograd kernel of every declared operator: it differentiates, or it raises."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule._runtime import abi
from ferrule._torch import encoding, intermediates, private, random
from ferrule._torch.definition import NEEDED, Definition, Formula, LazyFunction
from ferrule._torch.derivatives import Derivatives, Named, has_fractions, tangent_like, unnamed_message
from ferrule._torch.opaque import snapshot
from ferrule._torch.signature import apart_from, map_tensors, storages, tensors

_Run = Callable[[list[Any]], Any]


class _Slot:
    """Marks a tensor's place in a value whose tensors autograd holds."""


def _hollow(value: Any) -> Any:
    return map_tensors(lambda _: _Slot, value)


def _fill(value: Any, source: Iterator[Any]) -> Any:
    if isinstance(value, list):
        return [_fill(item, source) for item in value]
    return next(source) if value is _Slot else value


def _is_transforming() -> bool:
    return private.transforms_active() or intermediates.is_transforming()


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


def _fallback(definition: Definition, names: Sequence[str], lacking: str) -> Formula:
    """The reference, or a formula that raises. torch.func records everything that backward does, whether or
    not anything will differentiate that, so the refusal cannot come sooner."""

    def refuse() -> None:
        raise _lacks_formula(definition, lacking)

    return Formula(tuple(names), (), None if definition.has_repeatable_reference else refuse)


def _has_formula(definition: Definition, name: str) -> bool:
    return any(name in formula.inputs for formula in definition.formulas)


def _formulas_for(definition: Definition, names: Sequence[str]) -> list[Formula]:
    formulas = [f for f in definition.formulas if not set(f.inputs).isdisjoint(names)]
    others = [name for name in names if not _has_formula(definition, name)]
    return [*formulas, _fallback(definition, others, others[0])] if others else formulas


def _without_unverified_formulas(definition: Definition, varying: list[str]) -> Definition:
    """A backward operator may be given an intermediate for which it has no formula. Its other formulas may
    allow for that, as ATen's do, or not. So none is used, unless its entry says `NAME: None`."""
    for name in varying if definition.formulas and intermediates.are_in_use() else ():
        if not _has_formula(definition, name):
            return dataclasses.replace(definition, formulas=(_fallback(definition, varying, name),))
    return definition


class _Call:
    """One differentiable call. After `forward` it refers to no tensor, so the graph alone keeps them."""

    def __init__(
        self, definition: Definition, arguments: Named, wanted: list[str], dual: list[str], run: _Run
    ) -> None:
        self.definition, self.arguments, self.dual, self.run = definition, arguments, dual, run
        signature = definition.signature
        self.overwritten = [p.name for p in signature.arguments if p.written]
        self.results = {
            i: p.name for i, p in enumerate(signature.results) if p.holds_tensors and not p.returns_argument
        }
        self.written = [name for name in self.overwritten if self.enters_graph(name, name in wanted + dual)]
        # Autograd takes a view that is written in place to be the first input.
        self.order = self.written + [
            p.name for p in signature.arguments if p.holds_tensors and p.name not in self.written
        ]
        self.formulas, self.varying = _formulas_for(definition, wanted), tuple(dict.fromkeys(wanted + dual))
        for formula in self.formulas:
            if isinstance(formula.function, LazyFunction):
                formula.function.load()
        if isinstance(definition.reference, LazyFunction) and not all(f.function for f in self.formulas):
            definition.reference.load()  # compiled autograd traces backward, and cannot trace an import
        self.uses = {name for f in self.formulas for name in (f.uses if f.function else arguments)}
        if dual:
            self.uses |= {name for f in definition.formulas + definition.tangents for name in f.uses}
        self.is_transformed, self.grad_enabled = bool(dual) or _is_transforming(), torch.is_grad_enabled()
        self.anchor: torch.Tensor | None = None
        self.is_given_intermediates = intermediates.are_in_use()
        self.intermediates = {
            saved: name
            for name in definition.constants + definition.unnamed
            if (saved := f"new_{name}" if name in self.overwritten else name) in self.uses
        }
        given = tensors([*arguments.values()])
        if self.intermediates and not any(map(private.may_be_differentiated_twice, given)):
            self.intermediates = {}
        if dual or (self.is_transformed and (self.intermediates or definition.unnamed)):
            self.uses |= {*arguments}
        # A tracer would take a write inside the Function for one under no_grad, and drop its gradient.
        written = tensors([arguments[name] for name in self.written])
        self.in_place = (
            len(written) == 1
            and not (self.results or dual or self.intermediates)
            and private.is_real(written[0])
        )
        self.complex = [t.is_complex() for t in tensors([arguments[name] for name in self.order])]

    def enters_graph(self, written: str, varies: bool) -> bool:
        """A running mean must stay outside, and another tensor must not, so only the entry can tell."""
        definition = self.definition
        if written in definition.constants:
            if varies:
                raise RuntimeError(
                    f"{definition.signature.label}: {written} requires grad, but it is written, and "
                    "`output_differentiability` leaves its new value outside the graph"
                )
            return False
        if written not in definition.unnamed or _has_formula(definition, written):
            return True
        if any(map(has_fractions, tensors(self.arguments[written]))):
            raise RuntimeError(unnamed_message(definition, written))
        return False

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
        saved = {
            name: apart_from(written, value, snapshot)
            for name, value in self.arguments.items()
            if name in self.uses
        }
        if NEEDED in self.uses:
            saved.setdefault(NEEDED, self.varying)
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
                stack.enter_context(intermediates.transforming())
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
        ctx.mark_non_differentiable(*tensors([outputs.get(name) for name in self.definition.constants]))
        self.unnamed = [
            n for n in self.definition.unnamed if any(map(has_fractions, tensors(outputs.get(n))))
        ]
        if self.unnamed:  # to see whether the loss uses them
            ctx.set_materialize_grads(False)
            self.geometries = [(t.shape, t.dtype, t.device) for t in tensors(list(outputs.values()))]
        afterwards = {f"new_{name}": arguments[name] for name in self.overwritten}
        afterwards |= {name: returned[i] for i, name in self.results.items()}
        saved = {name: value for name, value in afterwards.items() if name in self.uses} | saved
        self.intermediates = {
            n: output
            for n, output in self.intermediates.items()
            if any(map(has_fractions, tensors(saved[n])))
        }
        ctx.save_for_backward(*tensors(list(saved.values())))
        if self.dual:
            ctx.save_for_forward(*tensors([*saved.values(), *outputs.values()]))
        self.saved = {name: _hollow(value) for name, value in saved.items()}
        self.outputs = {name: _hollow(value) for name, value in outputs.items()}
        self.returned = [_hollow(value) for value in returned]
        self.arguments = {name: _hollow(value) for name, value in self.arguments.items()}
        return tuple(tensors(list(outputs.values())))

    def derivatives(self, saved: Iterator[Any]) -> Derivatives:
        scope = {name: _fill(value, saved) for name, value in self.saved.items()}
        found = Derivatives(self.definition, scope, self.unnamed, self.is_transformed)
        found.has_intermediates = self.is_given_intermediates
        if self.intermediates and (torch.is_grad_enabled() or private.in_dual_level()):
            found.tie_to_arguments(self.intermediates, self.anchor)
        return found

    def by_output(self, flat: Sequence[Any]) -> Named:
        """Those of the outputs in the graph."""
        each = iter(flat)
        named = {name: _fill(value, each) for name, value in self.outputs.items()}
        return {name: value for name, value in named.items() if name not in self.definition.constants}

    def incoming(self, grads: Sequence[torch.Tensor | None]) -> Named:
        """The outputs' gradients. One that the loss does not use has zeros, or if it is unnamed, no entry."""
        given = self.by_output(grads)
        if not self.unnamed:
            return given
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, self.geometries, strict=True)
        ]
        return {n: v for n, v in self.by_output(filled).items() if n not in self.unnamed or tensors(given[n])}

    def backward(self, ctx: Any, grads: Sequence[torch.Tensor | None]) -> list[Any]:
        derivatives = self.derivatives(iter(ctx.saved_tensors))
        with intermediates.transforming() if self.is_transformed else contextlib.nullcontext():
            found = derivatives.gradients(self.formulas, self.incoming(grads))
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
        if self.definition.has_repeatable_reference:
            routes.append([Formula(tuple(self.dual), (), None)])
        for formulas in routes:
            try:
                return derivatives.transposed(formulas, {name: tangents[name] for name in self.dual}, outputs)
            except RuntimeError as error:
                cause = error
        raise NotImplementedError(
            f"{self.definition.signature.label}: {self.dual[0]} has a tangent, but the operator has no "
            "forward-mode derivative. Give it a `jvp` that names each tangent, a `reference`, or a "
            "`backward` that can be differentiated."
            + "".join(f" {unnamed_message(self.definition, name)}" for name in self.unnamed)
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
            tangents[name] = map_tensors(snapshot, tangents[name])
        in_graph = {name: value for name, value in outputs.items() if name not in self.definition.constants}
        wanted = [name for name, value in in_graph.items() if any(map(has_fractions, tensors(value)))]
        # Formulas that leave out an input's tangent would take it for zero.
        named = {name for formula in self.definition.tangents for name in formula.uses}
        is_whole = all(f"tangent_{name}" in named for name in self.dual)
        found = derivatives.by_tangent_formulas(tangents) if is_whole else {}
        if not found.keys() >= {*wanted}:
            found = self.derived_tangents(derivatives, tangents, in_graph) | found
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
        with intermediates.transforming():
            return private.on_primals(ctx.call.jvp, ctx.saved_tensors, tangents)

    return private.applied_at_this_level(name, forward, backward, jvp)


def _obstacle(definition: Definition, wanted: list[str], dual: list[str]) -> RuntimeError | None:
    """Why the call cannot be differentiated."""
    signature = definition.signature
    if any(param.described for param in signature.arguments):
        return RuntimeError(
            f"{signature.label}: an argument requires grad, but calls with out= cannot be differentiated"
        )
    has_view = any(param.flags & abi.VIEW for param in signature.results)
    if dual and (
        has_view or not (definition.formulas or definition.tangents or definition.has_repeatable_reference)
    ):
        return NotImplementedError(
            f"{signature.label}: {dual[0]} has a tangent, but the operator has no forward-mode derivative"
        )
    lacking = [name for name in wanted if not _has_formula(definition, name)]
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
    given = {param.name: value for param, value in zip(signature.arguments, values, strict=True)}
    wanted = [name for name, value in given.items() if private.needs_grad(tuple(tensors(value)), {})]
    dual = _with_tangents(given)
    if not wanted and not dual:
        return run(values)
    definition = _without_unverified_formulas(definition, list(dict.fromkeys(wanted + dual)))
    if obstacle := _obstacle(definition, wanted, dual):
        constants = _run_if_constant(definition, values, run)
        if constants is None:
            raise obstacle
        return signature.pack(constants)
    if definition.replays:
        generators, run = random.recorded(definition, given, run)
        given |= generators
    call = _Call(definition, given, wanted, dual, run)
    call.refuse_leaves()
    if definition.has_contract and (definition.names or (call.written and not call.in_place)):
        # The names need a contract that holds, and clones would hide an overlap.
        real = call.written and all(private.is_real(t) and t.is_cpu for t in tensors(values))
        (encoding.check_call if real else encoding.check_shapes)(
            definition.native, signature.arguments, values
        )
    function = _function_for(definition.name.replace("::", "_").replace(".", "_"))
    source = iter(function(*tensors([given[name] for name in call.order]), call, call.inputs_to_save()))
    if call.intermediates and not call.is_transformed:
        call.anchor = intermediates.anchor(tensors(values))
    for tensor in tensors([given[name] for name in call.written]):
        new = next(source)
        if not call.in_place:
            tensor.copy_(new)
    results = zip(signature.results, call.returned, strict=True)
    return signature.pack(
        [values[p.argument] if p.returns_argument else _fill(value, source) for p, value in results]
    )

"""A short way through autograd for the usual call: new tensors from ordinary ones, under no transform.

autograd.py gives the same, and serves every other call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._torch import intermediates, private
from ferrule._torch.definition import NEEDED, Definition, LazyFunction
from ferrule._torch.read_only import call_read_only, call_reader, cannot_write

_ORDINARY = torch.Tensor, torch.nn.Parameter
# What the dispatcher would leave as it is.
_EXACT = {"T": _ORDINARY, "i": (int,), "f": (float,), "b": (bool,)}


def suits(definition: Definition) -> bool:
    signature, uses = definition.signature, {name for f in definition.formulas for name in f.uses}
    return bool(
        definition.formulas
        and definition.has_contract
        and not (definition.unnamed or definition.replays or uses & {*definition.constants})
        and all(formula.function for formula in definition.formulas)
        and all(p.code == "T" and p.argument < 0 for p in signature.results)
        and all(not p.written and (p.code in ("T", "?T") or not p.holds_tensors) for p in signature.arguments)
    )


def _protected(function: Any, namespace: str) -> Callable[[list[Any]], Any]:
    if isinstance(function, LazyFunction):
        return functools.partial(call_read_only, function.load())
    return functools.partial(call_reader if cannot_write(function, namespace) else call_read_only, function)


class _Route:
    """For calls in which the same arguments require grad. Its values are the arguments, the results, their
    gradients, and then the other names that the formulas use."""

    def __init__(self, definition: Definition, wanted: list[str]) -> None:
        self.definition, signature = definition, definition.signature
        params, gradients = [*signature.arguments, *signature.results], [*definition.gradient_names.values()]
        formulas = [f for f in definition.formulas if not {*f.inputs}.isdisjoint(wanted)]
        uses, known = {name for f in formulas for name in f.uses}, [*(p.name for p in params), *gradients]
        self.others, self.wanted = sorted(uses - {*known}), tuple(wanted)
        self.is_named = bool({*self.others} - {NEEDED})
        self.saved = [i for i, p in enumerate(params) if p.name in uses and p.holds_tensors]
        self.kept = [i for i, p in enumerate(params) if p.name in uses and not p.holds_tensors]
        self.constants = [i for i, p in enumerate(signature.results) if p.name in definition.constants]
        self.blank, self.inputs = [None] * len(params), len(signature.arguments)
        place = [*known, *self.others].index
        self.formulas = [
            (
                _protected(f.function, definition.name.partition("::")[0]),
                [*map(place, f.uses)],
                [place(name) if name in wanted else -1 for name in f.inputs],
            )
            for f in formulas
        ]
        self.apply = functools.partial(_apply_for(definition.name), self)


@functools.cache
def _apply_for(name: str) -> Callable[..., Any]:
    def forward(ctx: Any, route: _Route, run: Callable[..., Any], *values: Any) -> Any:
        returned = run(*values)
        results = returned if type(returned) is tuple else (returned,)
        ctx.route, known = route, values + results
        if route.saved:
            ctx.save_for_backward(*[known[i] for i in route.saved])
        if route.kept:
            ctx.kept = [known[i] for i in route.kept]
        if route.constants:
            ctx.mark_non_differentiable(*[results[i] for i in route.constants])
        if route.others:
            names = route.definition.names(*values) if route.is_named and route.definition.names else {}
            ctx.others = [names.get(name, route.wanted) for name in route.others]
        return returned

    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        route = ctx.route
        scope, found = [*route.blank, *grads], [None] * (2 + route.inputs)
        if route.saved:
            for place, value in zip(route.saved, ctx.saved_tensors, strict=True):
                scope[place] = value
        if route.kept:
            for place, value in zip(route.kept, ctx.kept, strict=True):
                scope[place] = value
        if route.others:
            scope += ctx.others
        for function, uses, places in route.formulas:
            given = function([scope[place] for place in uses])
            each = route.definition.signature.unpack(given, len(places)) if places[1:] else (given,)
            for index, grad in enumerate(each):
                if places[index] >= 0:
                    is_complex = isinstance(grad, torch.Tensor) and grad.is_complex()
                    found[2 + places[index]] = grad.real if is_complex else grad
        return tuple(found)

    return private.plain_apply(name.replace("::", "_").replace(".", "_"), forward, backward)


class Routes:
    def __init__(self, definition: Definition) -> None:
        self.definition, self.known = definition, dict[int, Callable[..., Any]]()
        self.exact = [
            (*_EXACT.get(p.code.removeprefix("?"), ()), *([type(None)] if p.code[0] == "?" else []))
            for p in definition.signature.arguments
        ]
        self.places = [i for i, p in enumerate(definition.signature.arguments) if p.holds_tensors]

    def route(self, definition: Definition, values: list[Any]) -> Callable[..., Any] | None:
        if torch.compiler.is_dynamo_compiling():  # after a graph break, it takes up the frames that run
            return None
        if definition is not self.definition or private.is_anything_watching() or intermediates.is_special():
            return None
        wanted = 0
        for place in self.places:
            if (tensor := values[place]) is None:
                continue
            if (
                type(tensor) not in _ORDINARY
                or tensor.is_complex()
                or (not tensor.is_cpu and not tensor.is_cuda)
            ):
                return None
            wanted |= tensor.requires_grad << place
        return self.known.get(wanted) or self.learn(wanted)

    def shortcut(self, definition: Definition, values: Sequence[Any]) -> Callable[..., Any] | None:
        """For values that the dispatcher has not converted."""
        if torch.compiler.is_dynamo_compiling() or definition is not self.definition:
            return None
        wanted = 0
        for place, value in enumerate(values):
            if (kind := type(value)) not in self.exact[place]:
                return None
            if kind in _ORDINARY:
                if value.is_complex() or not private.has_ordinary_keys(value):
                    return None
                wanted |= value.requires_grad << place
        if not (wanted and private.is_autograd_first()) or intermediates.is_special():
            return None
        return self.known.get(wanted) or self.learn(wanted)

    def learn(self, wanted: int) -> Callable[..., Any] | None:
        """`wanted` has a bit for each argument that requires grad."""
        names = [p.name for i, p in enumerate(self.definition.signature.arguments) if wanted >> i & 1]
        if {name for formula in self.definition.formulas for name in formula.inputs} >= {*names}:
            self.known[wanted] = _Route(self.definition, names).apply
        return self.known.get(wanted)

"""A short way through autograd for the usual call: new tensors from ordinary ones, under no transform.

autograd.py gives the same, and serves every other call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ferrule._torch import intermediates, private
from ferrule._torch.definition import NEEDED, Definition, LazyFunction
from ferrule._torch.read_only import call_read_only

_ORDINARY = torch.Tensor, torch.nn.Parameter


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
        self.count, self.inputs, place = len(params), len(signature.arguments), [*known, *self.others].index
        self.formulas = [
            (
                f.function.load() if isinstance(f.function, LazyFunction) else f.function,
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
        known, found = [None] * route.count, [None] * (2 + route.inputs)
        for place, value in zip(route.saved, ctx.saved_tensors, strict=True) if route.saved else ():
            known[place] = value
        for place, value in zip(route.kept, ctx.kept, strict=True) if route.kept else ():
            known[place] = value
        scope = [*known, *grads, *(ctx.others if route.others else ())]
        for function, uses, places in route.formulas:
            given = call_read_only(function, [scope[place] for place in uses])
            each = route.definition.signature.unpack(given, len(places)) if places[1:] else [given]
            for place, grad in zip(places, each, strict=True):
                if place >= 0:
                    found[2 + place] = (
                        grad.real if isinstance(grad, torch.Tensor) and grad.is_complex() else grad
                    )
        return tuple(found)

    return private.plain_apply(name.replace("::", "_").replace(".", "_"), forward, backward)


class Routes:
    def __init__(self, definition: Definition) -> None:
        self.definition, self.known = definition, dict[int, _Route | None]()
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
        if wanted not in self.known:
            names = [p.name for i, p in enumerate(definition.signature.arguments) if wanted >> i & 1]
            covered = {name for formula in definition.formulas for name in formula.inputs}
            self.known[wanted] = _Route(definition, names) if covered >= {*names} else None
        route = self.known[wanted]
        return route.apply if route else None

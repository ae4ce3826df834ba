"""An operator's gradients and tangents, from its formulas or its reference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._torch import intermediates, private
from ferrule._torch.definition import Definition, Formula
from ferrule._torch.signature import map_tensors, tensors
from ferrule._torch.unharmed import call_unharmed

Named = dict[str, Any]


def has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _fitted(value: Tensor, like: Tensor) -> Tensor:
    return (value.real if value.is_complex() and not like.is_complex() else value).to(like.dtype)


@contextlib.contextmanager
def _refusing_randomness(definition: Definition, grads: Sequence[Tensor]) -> Iterator[None]:
    def state() -> bytes | None:
        with private.unwatched():
            return torch.get_rng_state().numpy().tobytes() if all(type(g) is Tensor for g in grads) else None

    before = state()
    yield
    if before != state():
        label = definition.signature.label
        raise RuntimeError(f"{label}: its reference draws random numbers, so backward cannot run it again")


class Derivatives:
    """Of one call. `scope` has the values that the formulas name."""

    def __init__(self, definition: Definition, scope: Named, gradient_names: dict[str, str]) -> None:
        self.definition, self.signature, self.scope = definition, definition.signature, scope
        self.gradient_names = gradient_names  # of the outputs in the graph
        self.intermediates: Sequence[str] = ()

    def _reference_outputs(self, inputs: Named, grads: Sequence[Tensor]) -> Named:
        assert self.definition.reference
        values = {}
        for p in self.signature.arguments:
            value = inputs.get(p.name, self.scope[p.name])
            values[p.name] = map_tensors(torch.clone, value) if p.written else value
        with _refusing_randomness(self.definition, grads):
            returned = self.definition.call(self.definition.reference, list(values.values()))
        new = [
            (i, p.name)
            for i, p in enumerate(self.signature.results)
            if p.name in self.gradient_names and not p.returns_argument
        ]
        values |= {name: self.signature.unpack(returned)[i] for i, name in new}
        return {name: values[name] for name in self.gradient_names}

    def tie_to_arguments(
        self, names: Sequence[str], by_reference: bool, raises: bool, more: Sequence[Tensor]
    ) -> None:
        """For a derivative that may be differentiated in turn: see `intermediates`."""
        self.intermediates = names
        if by_reference and all(p.name in self.scope for p in self.signature.arguments):
            outputs = self._reference_outputs({}, ())
            self.scope |= {name: outputs[name] for name in names}
            return
        known = [self.scope.get(p.name) for p in self.signature.arguments]
        sources = [*filter(has_fractions, [*tensors(known), *more])]
        for name in names:
            self.scope[name] = map_tensors(
                lambda t, name=name: intermediates.underived(self.signature.label, name, t, sources, raises),
                self.scope[name],
            )

    def _through_reference(self, names: Sequence[str], grads: Sequence[Tensor]) -> list[Any]:
        given = [self.scope[name] for name in names]
        floats = [t for t in tensors(given) if has_fractions(t)]

        def with_floats(source: Iterable[Any], others: bool) -> list[Any]:
            each = iter(source)
            return [
                map_tensors(lambda t: next(each) if has_fractions(t) else t if others else None, v)
                for v in given
            ]

        def outputs(*leaves: Tensor) -> list[Tensor]:
            inputs = dict(zip(names, with_floats(leaves, True), strict=True))
            return tensors([*self._reference_outputs(inputs, grads).values()])

        if private.is_transformed([*floats, *grads]):
            flags = [*map(has_fractions, grads)]
            pull = torch.func.vjp(
                lambda *leaves: [t for t, flag in zip(outputs(*leaves), flags, strict=True) if flag], *floats
            )[1]
            with private.autocast_off():
                return with_floats(pull([*filter(has_fractions, grads)]), False)
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            leaves = [
                t.view_as(t) if again and t.requires_grad else t.detach().requires_grad_() for t in floats
            ]
            pairs = [
                (out, grad) for out, grad in zip(outputs(*leaves), grads, strict=True) if out.requires_grad
            ]
        if not pairs:
            raise RuntimeError(f"{self.signature.label}: autograd cannot differentiate its reference")
        with private.autocast_off():
            found = torch.autograd.grad(
                [o for o, _ in pairs],
                leaves,
                [g for _, g in pairs],
                create_graph=again,
                materialize_grads=True,
            )
        return with_floats(found, False)

    def _evaluate(self, formula: Formula, more: Named) -> Named:
        assert formula.function
        values = [(self.scope | more)[name] for name in formula.uses]
        if self.intermediates:
            copies = {
                n: map_tensors(torch.clone, value) for n, value in zip(formula.uses, values, strict=True)
            }
            with intermediates.in_use([copies.get(name) for name in self.intermediates]):
                result = formula.function(*copies.values())
        else:
            result = call_unharmed(formula.function, values)
        return dict(zip(formula.inputs, self.signature.unpack(result, len(formula.inputs)), strict=True))

    def gradients(self, formulas: Sequence[Formula], grads: Named) -> Named:
        """By the name of each input, from those of the outputs."""
        found: Named = {}
        for formula in formulas:
            if formula.function:
                found |= self._evaluate(
                    formula, {self.gradient_names[name]: grad for name, grad in grads.items()}
                )
            else:
                flat = tensors(list(grads.values()))
                found |= zip(formula.inputs, self._through_reference(formula.inputs, flat), strict=True)
        return found

    def items(self, name: str, value: Any, places: Any) -> list[Any]:
        """What a formula gave for an argument or output, as one item for each of its tensors."""
        if not isinstance(places, list):
            return [] if places is None else [value]
        if value is not None and len(value) != len(places):
            raise RuntimeError(
                f"{self.signature.label}: {name} has {len(places)} tensors, but its formula gave "
                f"{len(value)} gradients"
            )
        return [None if value is None else value[i] for i, place in enumerate(places) if place is not None]

    def transposed(self, formulas: Sequence[Formula], tangents: Named, outputs: Named) -> Named:
        """Backward is linear in the outputs' gradients, so its own backward takes tangents forward."""
        floats, used = [t for t in tensors(list(outputs.values())) if has_fractions(t)], list[Tensor]()

        def backward(*grads: Tensor) -> list[Tensor]:
            each, found = iter(grads), []
            named = {
                n: map_tensors(lambda t: next(each) if has_fractions(t) else torch.zeros_like(t), v)
                for n, v in outputs.items()
            }
            for name, value in self.gradients(formulas, named).items():
                places = tangents.get(name)
                for grad, tangent in zip(self.items(name, value, places), tensors(places), strict=True):
                    if grad is not None and has_fractions(tangent):
                        found.append(_fitted(grad, tangent).sum_to_size(tangent.shape))
                        used.append(tangent)
            return [*found, grads[0].sum() * 0]

        returned, pull = torch.func.vjp(backward, *map(torch.zeros_like, floats))[:2]
        each = iter(pull([*used, torch.zeros_like(returned[-1])]))
        return {
            n: map_tensors(lambda t: next(each) if has_fractions(t) else None, v) for n, v in outputs.items()
        }

    def by_tangent_formulas(self, tangents: Named) -> Named:
        named = {f"tangent_{name}": value for name, value in tangents.items()}
        return {
            name: value
            for formula in self.definition.tangents
            for name, value in self._evaluate(formula, named).items()
        }


def tangent_like(output: Tensor, tangent: Tensor | None) -> Tensor:
    """A tensor of its own, since a write to the output will change it."""
    return torch.zeros_like(output) if tangent is None else _fitted(tangent, output).expand_as(output).clone()

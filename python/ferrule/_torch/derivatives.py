"""An operator's gradients and tangents, from its formulas or its reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._torch import intermediates, opaque, private, random
from ferrule._torch.definition import Definition, Formula
from ferrule._torch.read_only import call_read_only
from ferrule._torch.signature import map_tensors, tensors

Named = dict[str, Any]


def has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _fitted(value: Tensor, like: Tensor) -> Tensor:
    return (value.real if value.is_complex() and not like.is_complex() else value).to(like.dtype)


def unnamed_message(definition: Definition, output: str) -> str:
    return (
        f"{definition.signature.label}: its output {output} needs a derivative, but no formula names "
        f"`grad_{output}`. Give that a part in the formulas, or say that it has none: "
        f"`output_differentiability: {{{output}: false}}`."
    )


def _without_randomness(label: str, devices: set[torch.device], reference: Callable[[], Any]) -> Any:
    """Runs it, and raises if it draws: backward would differentiate other numbers than the call's."""
    if torch.compiler.is_dynamo_compiling() or private.is_being_compiled():
        # Tracing advances no generator, but vmap refuses to trace a draw.
        results = []

        def reference_that_must_not_be_random(unused: Tensor) -> Tensor:
            results.append(reference())
            return unused

        torch.vmap(reference_that_must_not_be_random, randomness="error")(torch.empty(1))
        return results[0]

    def states() -> list[bytes]:
        with private.unwatched():
            found = [
                torch.get_rng_state(),
                *(torch.cuda.get_rng_state(d) for d in devices if d.type == "cuda"),
            ]
            return [state.numpy().tobytes() for state in found]

    before, result = states(), reference()
    if before != states():
        raise RuntimeError(f"{label}: its reference draws random numbers, so backward cannot run it again")
    return result


def _reaches_other_leaves(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    """Whether the outputs depend on a tensor that requires grad, other than through the inputs."""
    seen = {torch.autograd.graph.get_gradient_edge(t).node for t in inputs}
    pending = [torch.autograd.graph.get_gradient_edge(t).node for t in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            pending += [source for source, _ in node.next_functions if source is not None]
    return False


def _pairwise(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    if isinstance(first, list | tuple):
        return [*map(function, first, second or [None] * len(first))]
    return function(first, second)


class Derivatives:
    """Of one call. `scope` has the values that the formulas name, and `unnamed` the outputs that they leave
    out. Only a transform may take the gradient through those from the reference."""

    def __init__(
        self, definition: Definition, scope: Named, unnamed: list[str], is_transformed: bool
    ) -> None:
        self.definition, self.signature, self.scope = definition, definition.signature, scope
        self.unnamed, self.is_transformed = unnamed, is_transformed
        self.has_intermediates = False

    def _reference_outputs(self, inputs: Named) -> Named:
        """And the arguments, as the reference leaves them."""
        reference, values = self.definition.reference, {}
        assert reference is not None
        for p in self.signature.arguments:
            value = inputs.get(p.name, self.scope[p.name])
            values[p.name] = map_tensors(torch.clone, value) if p.written else value
        given = list(values.values())
        devices = {t.device for t in tensors(given) if t.is_cuda}
        returned = _without_randomness(
            self.signature.label, devices, lambda: self.definition.call(reference, given)
        )
        for i, p in enumerate(self.signature.results):
            if p.holds_tensors and not p.returns_argument:
                values[p.name] = self.signature.unpack(returned)[i]
        return values

    def tie_to_arguments(self, outputs: dict[str, str], anchor: Tensor | None) -> None:
        """For a derivative that may be differentiated in turn: see `intermediates`. `outputs` has the name of
        each, under its name in the formulas."""
        self.has_intermediates = True
        arguments = [p.name for p in self.signature.arguments]
        if self.definition.has_repeatable_reference and self.scope.keys() >= {*arguments}:
            again = self._reference_outputs({})
            self.scope |= {name: again[output] for name, output in outputs.items()}
            return
        sources = [*filter(has_fractions, tensors([anchor, *map(self.scope.get, arguments)]))]
        for name in outputs:
            self.scope[name] = map_tensors(
                lambda t, name=name: intermediates.underived(self.signature.label, name, t, sources),
                self.scope[name],
            )

    def _through_reference(self, names: Sequence[str], named_grads: Named) -> list[Any]:
        given, grads = [self.scope[name] for name in names], tensors([*named_grads.values()])
        floats = [t for t in tensors(given) if has_fractions(t)]

        def with_floats(source: Iterable[Any], others: bool) -> list[Any]:
            each = iter(source)
            return [
                map_tensors(lambda t: next(each) if has_fractions(t) else t if others else None, v)
                for v in given
            ]

        def outputs(*leaves: Tensor) -> list[Tensor]:
            inputs = dict(zip(names, with_floats(leaves, True), strict=True))
            found = self._reference_outputs(inputs)
            return tensors([found[name] for name in named_grads])

        if torch.compiler.is_dynamo_compiling() or private.is_transformed([*floats, *grads]):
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
        if not self.definition.has_contract and _reaches_other_leaves([o for o, _ in pairs], leaves):
            raise RuntimeError(
                f"{self.signature.label}: its function uses a tensor that requires grad, but only arguments "
                "get gradients; pass it as one"
            )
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
        if self.definition.replays:  # each formula starts from the call's first number
            if private.transforms_active() or any(map(private.is_batched_gradient, tensors(values))):
                raise random.cannot_replay(self.definition)
            values = [v.clone_state() if isinstance(v, torch.Generator) else v for v in values]
        with intermediates.in_use() if self.has_intermediates else contextlib.nullcontext():
            result = call_read_only(formula.function, values)
        return dict(zip(formula.inputs, self.signature.unpack(result, len(formula.inputs)), strict=True))

    def _add_unnamed(self, found: Named, grads: Named) -> Named:
        """Adds what reaches a formula's inputs through the outputs that it leaves out."""
        if self.is_transformed and self.definition.has_repeatable_reference:

            def added(more: Tensor | None, grad: Tensor | None) -> Tensor | None:
                if more is None or grad is None:
                    return more
                return more + _fitted(grad, more).sum_to_size(more.shape)

            pairs = zip(found, self._through_reference(list(found), grads), strict=True)
            return {name: _pairwise(added, more, found[name]) for name, more in pairs}

        def checked(grad: Tensor) -> Tensor:
            for name, value in grads.items():
                for tensor in filter(has_fractions, tensors(value)):
                    grad = grad + opaque.unknown_map(tensor, grad, unnamed_message(self.definition, name))
            return grad

        return {name: map_tensors(checked, value) for name, value in found.items()}

    def gradients(self, formulas: Sequence[Formula], grads: Named) -> Named:
        """By the name of each input, from those of the outputs."""
        found: Named = {}
        named = {self.definition.gradient_names[name]: grad for name, grad in grads.items()}
        unnamed = {name: grads[name] for name in self.unnamed if name in grads}
        for formula in formulas:
            if not formula.function:
                found.update(zip(formula.inputs, self._through_reference(formula.inputs, grads), strict=True))
            elif unnamed and any(name in named for name in formula.uses):
                found.update(self._add_unnamed(self._evaluate(formula, named), unnamed))
            else:
                found.update(self._evaluate(formula, named))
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

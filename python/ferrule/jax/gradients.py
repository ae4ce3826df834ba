"""Reverse mode from an entry's formulas: it differentiates, or it raises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ferrule._runtime import nodes
from ferrule._runtime.library import Hosted
from ferrule._runtime.operators import Declared
from ferrule.jax import sharding
from ferrule.jax.formulas import is_portable
from ferrule.jax.node import Node, Outputs


class Formula(NamedTuple):
    inputs: list[str]
    uses: list[str]
    text: str
    is_pytorchs: bool  # whose gradient of a complex number is the conjugate of JAX's


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Types:
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    varying_axes: frozenset[Any]


class _Kept(NamedTuple):
    """JAX remembers one structure of this for all the ways in which it differentiates one traced call. So
    what differs among those, such as the wanted inputs, is told by sizes alone."""

    types: _Types
    saved: dict[str, Any]
    wanted: dict[str, jax.Array]  # of sizes [0, 1] if so, and [0, 0] if not


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _carries(cotangent: Any) -> bool:
    return any(
        not isinstance(leaf, SymbolicZero) and _is_inexact(leaf) for leaf in jax.tree.leaves(cotangent)
    )


def _dense(cotangent: Any) -> jax.Array:
    if not _is_inexact(cotangent):
        return jnp.zeros(cotangent.shape)
    return jnp.zeros(cotangent.shape, cotangent.dtype) if isinstance(cotangent, SymbolicZero) else cotangent


def _conjugate(value: Any) -> Any:
    return jax.tree.map(lambda array: jnp.conj(array) if jnp.iscomplexobj(array) else array, value)


def _fitted(subject: str, gradient: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Summed over the dimensions that were broadcast, as PyTorch's autograd does."""
    gradient = jnp.asarray(gradient)
    extra = gradient.ndim - like.ndim
    if extra < 0 or any(
        own not in (1, size) for own, size in zip(like.shape, gradient.shape[extra:], strict=True)
    ):
        raise RuntimeError(f"{subject} must have sizes {list(like.shape)}, got {list(gradient.shape)}")
    if gradient.shape != like.shape:
        summed = [*range(extra), *(extra + d for d, size in enumerate(like.shape) if size == 1)]
        gradient = gradient.sum(summed).reshape(like.shape)
    return (gradient if jnp.issubdtype(like.dtype, jnp.complexfloating) else gradient.real).astype(like.dtype)


class Gradients:
    def __init__(self, op: Declared, library: Hosted, functions: dict[str, Any]) -> None:
        self.op, self.library, self.functions = op, library, functions
        written = [p.name for p in op.arguments if p.written]
        made = [p.name for p in op.results if p.holds_tensors and not p.returns_argument]
        # What a formula calls each output, and its gradient.
        self.outputs = {f"new_{name}": name for name in written} | {name: name for name in made}
        self.gradients = {
            f"grad_{name}" if len(self.outputs) > 1 else "grad": name for name in written + made
        }

    @functools.cached_property
    def formulas(self) -> dict[str, Formula]:
        """By input."""
        entry, library = self.op.entry, self.library
        tensors = {*self.outputs, *self.gradients, *(p.name for p in self.op.arguments if p.code[-1] in "TG")}
        # One that writes gives its new tensors here, and one that draws needs a key.
        pure = {
            name
            for name, overloads in library.functions.items()
            if not any(p.written or p.code == "G" for op in overloads for p in op.arguments)
        }
        found = []
        for given in entry["backward"]:
            text = (given["text"] or "").replace(f"torch.ops.{library.description['namespace']}.", "")
            if text and is_portable(text, tensors, pure - {*given["uses"]}):
                found.append(Formula(given["inputs"], given["uses"], text, True))
        found += [Formula(**given, is_pytorchs=False) for given in entry["jax_backward"]]
        return {name: formula for formula in found for name in formula.inputs}

    @functools.cached_property
    def unnamed(self) -> list[str]:
        """The outputs that no formula takes a gradient from. A constant is one, if a formula saves it."""
        uses = {
            name for key in ("backward", "jax_backward") for f in self.op.entry[key] for name in f["uses"]
        }
        left = [output for gradient, output in self.gradients.items() if gradient not in uses]
        return left if len(left) < len(self.gradients) else []

    def _left_out(self, name: str) -> list[str]:
        """The outputs that PyTorch's formula for this input takes a gradient from, and JAX's does not."""
        uses = {
            use for f in self.op.entry["backward"] if f["text"] and name in f["inputs"] for use in f["uses"]
        }
        return [
            self.gradients[use] for use in sorted(uses & self.gradients.keys() - {*self.formulas[name].uses})
        ]

    def _check(self, wanted: Sequence[str], cotangents: Outputs) -> None:
        label = self.op.label
        for name in wanted:
            if name not in self.formulas:
                raise RuntimeError(
                    f"{label}: JAX has no gradient for {name}, since its `backward` is missing or is not "
                    "calls of declared operators. Add a `jax_backward` to its declaration, or use "
                    f"stop_gradient on {name}."
                )
        for name in (*self.unnamed, *(output for each in wanted for output in self._left_out(each))):
            if wanted and _carries(cotangents[name]):
                raise RuntimeError(
                    f"{label}: a gradient has reached {name}, but no formula takes one from it"
                )

    def _evaluate(self, formula: Formula, scope: dict[str, Any], cotangents: Outputs) -> dict[str, Any]:
        convention = _conjugate if formula.is_pytorchs else lambda value: value
        for name in self.gradients.keys() & formula.uses:
            scope[name] = convention(jax.tree.map(_dense, cotangents[self.gradients[name]]))
        code = compile(formula.text, f"<the gradient of {self.op.label}>", "eval")
        found = convention(eval(code, {"jax": jax, "jnp": jnp} | self.functions, scope))
        if not formula.inputs[1:]:
            return {formula.inputs[0]: found}
        found = [None] * len(formula.inputs) if found is None else found
        if not isinstance(found, list | tuple) or len(found) != len(formula.inputs):
            raise RuntimeError(
                f"{self.op.label}: a formula must give a gradient for each of {', '.join(formula.inputs)}"
            )
        return dict(zip(formula.inputs, found, strict=True))

    def _backward(self, node: Node, kept: _Kept, cotangents: Outputs) -> list[Any]:
        inputs, known = kept.types.inputs, node.constants | kept.saved
        gradients: list[Any] = [None] * len(inputs)
        wanted = [name for name, flag in kept.wanted.items() if flag.shape[-1] and _carries(cotangents)]
        self._check(wanted, cotangents)
        found: dict[int, dict[str, Any]] = {}
        for name in wanted:
            formula, places = self.formulas[name], node.constants[name]
            if id(formula) not in found:
                uses = [use for use in formula.uses if use not in self.gradients]
                scope = {use: known[use] if use in known else node.name(use, inputs) for use in uses}
                found[id(formula)] = self._evaluate(formula, scope, cotangents)
            own, subject = found[id(formula)][name], f"{self.op.label}: the gradient of {name}"
            if (
                isinstance(places, list)
                and own is not None
                and (not isinstance(own, list | tuple) or len(own) != len(places))
            ):
                raise RuntimeError(f"{subject} must be a list of {len(places)} arrays")
            pairs = zip(places, own or (), strict=False) if isinstance(places, list) else [(places, own)]
            for place, gradient in pairs:
                if place is not None and gradient is not None and _is_inexact(inputs[place.index]):
                    gradients[place.index] = sharding.varying(
                        _fitted(subject, gradient, inputs[place.index]), kept.types.varying_axes
                    )
        return gradients

    def differentiable(self, node: Node) -> Callable[..., Outputs]:
        batchable = node.batchable()
        function: Any = jax.custom_vjp(lambda *inputs: batchable(*inputs))

        def forward(*given: Any) -> tuple[Outputs, Any]:
            inputs = [primal.value for primal in given]
            varying = {i for i, primal in enumerate(given) if primal.perturbed and _is_inexact(primal.value)}
            places = {name: {*nodes.inputs_in(value)} for name, value in node.constants.items()}
            wanted = {name: jnp.zeros((0, int(bool(own & varying)))) for name, own in places.items() if own}
            outputs = function(*inputs)
            known = {name: outputs[output] for name, output in self.outputs.items()}
            known |= {name: nodes.map_inputs(inputs.__getitem__, node.constants[name]) for name in wanted}
            uses = {use for formula in self.formulas.values() for use in formula.uses}
            types = _Types(
                tuple(jax.ShapeDtypeStruct(jnp.shape(array), array.dtype) for array in inputs),
                sharding.varying_axes(*inputs),
            )
            return outputs, _Kept(types, {name: known[name] for name in uses & known.keys()}, wanted)

        def backward(kept: _Kept, cotangents: Outputs) -> tuple[Any, ...]:
            return tuple(self._backward(node, kept, cotangents))

        function.defvjp(forward, backward, symbolic_zeros=True)
        return function

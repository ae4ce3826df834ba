"""Takes a call apart into what JAX traces and what is constant, and puts its outputs together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from ferrule._numpy import values
from ferrule._runtime import abi, nodes
from ferrule._runtime.library import Hosted
from ferrule._runtime.nodes import Input
from ferrule._runtime.operators import Declared, Param
from ferrule.jax import sharding
from ferrule.jax.gradients import Gradients
from ferrule.jax.node import Node, Outputs, register

_MOST_COMPILED = 1024  # sets of constant arguments, for one operator


def _obstacle(op: Declared) -> str | None:
    if op.native.flags & abi.DATA_DEPENDENT:
        return "the sizes of its results depend on data"
    unknown = [p.name for p in op.results if not (p.described or p.returns_argument)]
    unknown += [p.name for p in op.arguments if p.is_out and not any(op.native.steps)]
    general = nodes.obstacle(op.native, op.arguments, op.results)
    return general or (f"only its kernel knows the sizes of {unknown[0]}" if unknown else None)


def _random_bits(key: Any, subject: str) -> jax.Array:
    if not values.is_array(key):
        raise TypeError(f"{subject} must be a key from jax.random.key, got {type(key).__name__}")
    return jax.random.bits(key, (4,), jnp.uint32)


class Operator:
    def __init__(self, declared: Declared, library: Hosted, functions: dict[str, Any]) -> None:
        self.declared, self.obstacle = declared, _obstacle(declared)
        self.key = register(declared, library)
        self.gradients = Gradients(declared, library, functions)
        self.compiled = functools.lru_cache(_MOST_COMPILED)(self._compile)

    def _compile(self, node: Node) -> Callable[..., Outputs]:
        differentiable = self.gradients.differentiable(node)

        def call(*inputs: jax.Array) -> Outputs:
            return differentiable(*inputs)

        call.__name__ = call.__qualname__ = self.declared.label
        return jax.jit(call, inline=True)

    def _constant(self, param: Param, code: str, value: Any, inputs: list[Any]) -> Any:
        """The value, with an Input in the place of each array that it adds to `inputs`."""
        subject, length = f"{self.declared.label}: {param.name}", param.length if code == param.code else 0
        if value is None and code[0] == "?":
            return None
        code = code.removeprefix("?")
        is_traced = isinstance(value, jax.core.Tracer)
        if code == "G":
            value = _random_bits(value, subject)
        elif code == "T":
            if not isinstance(value, jax.Array | numpy.ndarray | numpy.generic):
                raise values.mismatch(code, value, subject)
        elif not (
            is_traced and code == "i" and value.shape == () and jnp.issubdtype(value.dtype, jnp.signedinteger)
        ):
            if is_traced:
                raise TypeError(
                    f"{subject} must be a constant, got the traced {jax.typeof(value).str_short()}; "
                    "name it in jit's static_argnames"
                )
            value = values.plain(code, value, subject, length)
            return (
                [self._constant(param, code[1:], item, inputs) for item in value] if code[0] == "[" else value
            )
        inputs.append(value.astype(int) if code == "i" else value)
        return Input(len(inputs) - 1)

    def take(
        self, args: Sequence[Any], kwargs: dict[str, Any], takes_scalars: bool = True
    ) -> tuple[list[Any], list[Any]]:
        """The constants and the inputs. Raises TypeError for a call that is not of this overload."""
        op = self.declared
        listed = [i for i, param in enumerate(op.arguments) if param.name in op.entry["numbers"]]
        given = values.with_numbers(jnp, listed, op.bind(args, kwargs))
        for param, value in zip(op.arguments, given, strict=True):
            if not takes_scalars and param.holds_tensors and isinstance(value, numpy.generic):
                raise values.mismatch("T", value, f"{op.label}: {param.name}")
        inputs: list[Any] = []
        return [
            self._constant(p, p.code, v, inputs) for p, v in zip(op.arguments, given, strict=True)
        ], inputs

    def outputs(self, constants: list[Any], inputs: list[Any]) -> Outputs:
        op = self.declared
        if self.obstacle:
            raise RuntimeError(f"{op.label} cannot run in JAX, since {self.obstacle}")
        outputs = self.compiled(Node(op, self.key, constants))(*sharding.for_a_kernel(inputs))
        return outputs | {name: jax.lax.stop_gradient(outputs[name]) for name in op.entry["constants"]}

    def call(self, constants: list[Any], inputs: list[Any]) -> Any:
        """Gives the results, and then the new value of each written argument that is not among them."""
        op, outputs = self.declared, self.outputs(constants, inputs)
        names = [op.arguments[p.argument].name if p.returns_argument else p.name for p in op.results]
        names += [p.name for p in op.arguments if p.written and p.name not in names]
        return tuple(outputs[name] for name in names) if names[1:] else outputs[names[0]]

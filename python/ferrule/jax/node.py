"""An operator with its constant arguments, as XLA's custom call, and its rule for vmap."""

from __future__ import annotations

import ctypes as c
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferrule._build.paths import COPY
from ferrule._numpy import values
from ferrule._runtime import abi, nodes, operators
from ferrule._runtime.library import Hosted
from ferrule._runtime.operators import Declared
from ferrule.jax import sharding

Outputs = dict[str, Any]  # each written argument and new result: an array, a list of them or None

_TARGET = f"ferrule{COPY}_v1"
_X64 = "JAX has 64-bit arrays only with jax_enable_x64"
_keys: set[str] = set()


def register(op: Declared, library: Hosted) -> str:
    """Gives its name in a compiled program. JAX keeps those on disk, so each build has its own."""
    if not _keys:
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(nodes.hosts().fr_xla_handler), platform="cpu")
    key = f"{op.native.name.decode()}@{library.origin[1].hex()[:16]}"
    if key not in _keys and not nodes.hosts().fr_xla_add(key.encode(), c.byref(op.native)):
        raise MemoryError
    _keys.add(key)
    return key


def _tensor(array: Any) -> abi.Tensor:
    sizes = (c.c_int64 * len(array.shape))(*array.shape)
    return abi.Tensor(None, values.NUMBERS.get(array.dtype, len(values.DTYPES)), len(sizes), sizes)


class Node:
    def __init__(self, op: Declared, key: str, constants: list[Any]) -> None:
        self.op, self.key = op, key
        self.constants = {p.name: value for p, value in zip(op.arguments, constants, strict=True)}
        self.text = nodes.arguments_text(op.label, op.arguments, constants)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and (self.key, self.text) == (other.key, other.text)

    @functools.cached_property
    def traced_numbers(self) -> list[str]:
        params = [p for p in self.op.arguments if p.code[-1] == "i"]
        return [p.name for p in params if [*nodes.inputs_in(self.constants[p.name])]]

    def _needs_constants(self, name: str) -> RuntimeError:
        return RuntimeError(
            f"{self.op.label}: {name} must be known while JAX traces, so {' and '.join(self.traced_numbers)} "
            "must be constant; use jit's static_argnames"
        )

    def _described(self, name: str, tensor: abi.Tensor | tuple[abi.Tensor, ...] | None) -> Any:
        if isinstance(tensor, tuple):
            return [self._described(name, item) for item in tensor]
        if tensor is None:
            return None
        dtype = values.DTYPES[tensor.dtype]
        if dtype is None or jax.dtypes.canonicalize_dtype(dtype) != dtype:
            reason = "JAX has no such dtype" if dtype is None else _X64
            raise RuntimeError(
                f"{self.op.label}: {name} would have dtype {abi.DTYPES[tensor.dtype]}, but {reason}"
            )
        return jax.ShapeDtypeStruct(tuple(tensor.sizes[: tensor.rank]), dtype)

    def trace(self, inputs: Sequence[Any]) -> tuple[Outputs, dict[str, Any]]:
        """Checks the contract. Gives the new results' types, and its names that formulas use."""
        op, native = self.op, self.op.native
        named = operators.params_of(native.names, native.name_count)
        tensors = (abi.Tensor * len(inputs))(*map(_tensor, inputs))
        out, names = (abi.Value * len(op.results))(), (abi.Value * len(named))()
        with abi.context(abi.lib.fr_standalone_host()) as ctx:
            failed = nodes.hosts().fr_trace_node(
                ctx, c.byref(native), self.text.encode(), tensors, len(inputs), out, names
            )
            message = abi.lib.fr_error(ctx).decode(errors="replace")
            if (
                failed
                and "dtype" in message
                and "64" in message
                and jax.dtypes.canonicalize_dtype(int).itemsize < 8
            ):
                raise RuntimeError(f"{message}; {_X64}")
            if failed and self.traced_numbers and str(abi.UNKNOWN) in message:
                raise self._needs_constants("each dimension")
            ctx.check(failed)
            results = {}
            for param, value in zip(op.results, out, strict=True):
                if param.returns_argument:
                    continue
                if self.traced_numbers and (value.absent or param.code != "T"):
                    raise self._needs_constants(f"the size of {param.name}")
                results[param.name] = self._described(param.name, operators.decode(param.code, value))
            return results, {
                p.name: operators.decode(p.code, value) for p, value in zip(named, names, strict=True)
            }

    def name(self, name: str, inputs: Sequence[Any]) -> Any:
        """The value of one of the contract's names."""
        value, code = self.trace(inputs)[1][name], self.op.entry["names"][name]["type"]
        is_unknown = abi.UNKNOWN in (value if isinstance(value, tuple) else [value])
        if (
            self.traced_numbers
            and (is_unknown or code[-1] != "i")
            and not self.op.entry["names"][name]["choices"]
        ):
            raise self._needs_constants(name)
        return values.DTYPES[abi.DTYPES.index(value)] if code == "d" and value else value

    def _call(self, *inputs: jax.Array) -> Outputs:
        written = {p.name: self.constants[p.name] for p in self.op.arguments if p.written}
        places = list(nodes.inputs_in([*written.values()]))
        results = self.trace(inputs)[0]
        like = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
        types, tree = jax.tree.flatten(
            [nodes.map_inputs(like.__getitem__, [*written.values()]), [*results.values()]]
        )
        call = jax.ffi.ffi_call(_TARGET, types, input_output_aliases={i: k for k, i in enumerate(places)})
        outputs, axes = (
            call(*inputs, op=self.key, arguments=self.text) if types else [],
            sharding.varying_axes(*inputs),
        )
        new, made = jax.tree.unflatten(tree, [sharding.varying(output, axes) for output in outputs])
        return dict(zip([*written, *results], [*new, *made], strict=True))

    def _for_one_call(self, size: int, batched: Sequence[bool], inputs: Sequence[Any]) -> list[Any] | None:
        """The inputs with the batch in front, if the entry asks for that and its contract takes them."""
        leading = set(nodes.inputs_in([self.constants[name] for name in self.op.entry["one_call"]]))
        if any(is_batched and i not in leading for i, is_batched in enumerate(batched)):
            return None
        whole = [
            jnp.broadcast_to(array, (size, *array.shape)) if i in leading and not batched[i] else array
            for i, array in enumerate(inputs)
        ]
        sample = [
            jax.ShapeDtypeStruct(x.shape[bool(b) :], x.dtype) for x, b in zip(inputs, batched, strict=True)
        ]
        try:
            together, alone = (
                [t.dtype for t in jax.tree.leaves(self.trace(each)[0])] for each in (whole, sample)
            )
        except RuntimeError:
            return None
        return whole if together == alone else None  # an array of rank 0 promotes in another way

    def batchable(self) -> Callable[..., Outputs]:
        function = jax.custom_batching.custom_vmap(lambda *inputs: self._call(*inputs))

        def rule(size: int, batched: Sequence[bool], *inputs: jax.Array) -> tuple[Outputs, Any]:
            def sample(own: list[jax.Array | None]) -> Outputs:
                return function(*(shared if a is None else a for a, shared in zip(own, inputs, strict=True)))

            whole = self._for_one_call(size, batched, inputs)
            varying = [
                array if is_batched else None for array, is_batched in zip(inputs, batched, strict=True)
            ]
            outputs = jax.lax.map(sample, varying) if whole is None else function(*whole)
            return outputs, jax.tree.map(lambda _: True, outputs)

        function.def_vmap(rule)
        return function

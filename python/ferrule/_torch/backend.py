"""A back end's C kernels for PyTorch's own operators.

The C ABI carries neither a Scalar nor a number in a tensor's place, so PyTorch calls a Python kernel, which
converts those and calls a private twin of the operator.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import bridge, encoding, private
from ferrule._torch.definition import Definition
from ferrule._torch.operator import COMPOSITE, Operator, without_defaults
from ferrule._torch.signature import Param, tensors

# A call itself allocates, resizes and makes views through these, so a C kernel for one would call itself.
_BELOW_CALLS = ("aten::empty.memory_format", "aten::empty_strided", "aten::as_strided", "aten::resize_")
_Words = ctypes.c_int64 * (ctypes.sizeof(abi.Scalar) // 8)


def _map_scalars(function: Callable[[Any], Any], code: str, value: Any) -> Any:
    code = code.removeprefix("?")
    if value is None or not code.endswith("S"):
        return value
    return function(value) if code == "S" else [_map_scalars(function, code[1:], item) for item in value]


def _to_words(value: Any) -> list[int]:
    return list(_Words.from_buffer_copy(encoding.encode_scalar(value)))


def _from_words(words: list[int]) -> Any:
    return encoding.decode_scalar(abi.Scalar.from_buffer_copy(_Words(*words)))


def _types(schema: Any) -> list[list[str]]:
    return [
        [f"{item.type} {item.name}" for item in schema.arguments],
        [str(item.type) for item in schema.returns],
    ]


class AtenOperator(Operator):
    def check(self, definition: Definition) -> None:
        if self.name in _BELOW_CALLS:
            raise RuntimeError(
                f"{self.name} cannot have a C kernel; give the back end an `allocator` instead"
            )
        existing = private.find_operator(self.name)
        schema = existing and private.schema_of(existing)
        if not schema or _types(schema) != _types(definition.signature.schema):
            raise RuntimeError(
                f"the back end has a kernel for aten::{definition.signature.schema}, but this release of "
                f"PyTorch has {schema or 'no such operator'}; build it again"
            )

    def define(self) -> None:
        schema = re.sub(
            r"(?<![\w.])Scalar\b", "int[]", without_defaults(self.definition.native.schema.decode())
        )
        self.libraries = [private.lasting_library(self.twin_namespace, "FRAGMENT")]
        self.libraries[0].define(schema)
        self.libraries[0].impl(self.short_name, torch.library.fallthrough_kernel, "Autograd")
        self.public, self.twin = (
            private.defined_operator(f"{ns}::{self.short_name}") for ns in ("aten", self.twin_namespace)
        )
        self.defined, self.direct = True, functools.partial(private.call_kernel, self.twin, "PrivateUse1")
        self.decomposes = private.has_kernel(self.name, "CompositeImplicitAutograd")
        with bridge.context() as ctx:
            names = (name.encode() for name in (self.twin_namespace, self.short_name, COMPOSITE))
            ctx.check(not bridge.lib.fr_torch_register(ctx, self.slot, *names))

    def register_kernels(self) -> None:
        while self.python_kernels:
            private.unregister(self.python_kernels.popitem()[1])
        library = self.python_kernels["aten", "PrivateUse1"] = private.lasting_library("aten", "IMPL")
        library.impl(self.short_name, self.kernel, "PrivateUse1")
        # Once an operator that PyTorch decomposes has a kernel, PyTorch would drop its gradient.
        if self.definition.formulas or self.decomposes:
            library.impl(self.short_name, self.autograd, "AutogradPrivateUse1", with_keyset=True)

    def autograd(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        differentiates = private.in_dual_level() or private.needs_grad(args, kwargs)
        if differentiates and not self.definition.formulas:
            return self.public.decompose(*args, **kwargs)
        return super().autograd(keys, *args, **kwargs)

    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        definition = self.definition
        signature, values = definition.signature, definition.signature.bind(args, kwargs)

        def converted(param: Param, value: Any) -> Any:
            if param.code not in ("T", "?T") or value is None:
                return _map_scalars(_to_words, param.code, value)
            # As in `x * 2`. PyTorch also lets a 0-dim tensor on the CPU meet tensors on any device.
            if not isinstance(value, torch.Tensor):
                value = torch.tensor(value, dtype=torch.result_type(tensors(values)[0], value))
            if value.ndim or not value.is_cpu or param.written or definition.native.flags & abi.MIXED_DEVICES:
                return value
            return value.to(signature.device(values))

        returned = self.direct(list(map(converted, signature.arguments, values)))
        pairs = zip(signature.results, signature.unpack(returned), strict=True)
        return signature.pack([_map_scalars(_from_words, param.code, value) for param, value in pairs])

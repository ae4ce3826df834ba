"""A back end's C kernels for PyTorch's own operators.

The C ABI cannot carry a number in a tensor's place, so PyTorch calls a Python kernel, which converts those.
"""

from __future__ import annotations

from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._runtime.operators import Param
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.lowered import LoweredOperator
from ferrule._torch.operator import Operator
from ferrule._torch.signature import tensors

# A call itself allocates, resizes and makes views through these, so a C kernel for one would call itself.
_BELOW_CALLS = ("aten::empty.memory_format", "aten::empty_strided", "aten::as_strided", "aten::resize_")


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
        self.lowered = LoweredOperator(self.twin_namespace, self.definition, self.slot)
        self.defined, self.public = True, private.defined_operator(self.name)
        self.decomposes = private.has_kernel(self.name, "CompositeImplicitAutograd")

    def register_kernels(self) -> None:
        while self.python_kernels:
            private.unregister(self.python_kernels.popitem()[1][1])
        library = private.lasting_library("aten", "IMPL")
        self.python_kernels["aten", "PrivateUse1"] = self.kernel, library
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
                return value
            # As in `x * 2`. PyTorch also lets a 0-dim tensor on the CPU meet tensors on any device.
            if not isinstance(value, torch.Tensor):
                value = torch.tensor(value, dtype=torch.result_type(tensors(values)[0], value))
            if value.ndim or not value.is_cpu or param.written or definition.native.flags & abi.MIXED_DEVICES:
                return value
            return value.to(signature.device(values))

        assert self.lowered
        return self.lowered(definition, list(map(converted, signature.arguments, values)))

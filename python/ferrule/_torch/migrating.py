"""Kernels for an operator that another library has defined, and whose fake and gradient it keeps."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import device_kind
from ferrule._torch.lowered import LoweredOperator, lowered_schema
from ferrule._torch.operator import TWIN_PREFIX, Operator

_DEVICES = abi.BACKENDS[:-1]


def _plain(schema: Any) -> list[Any]:
    """All that a caller sees. The names of aliases are free."""
    return [
        (
            p.name if is_argument else "",
            str(p.real_type),
            p.default_value,
            p.kwarg_only,
            p.alias_info and p.alias_info.is_write,
        )
        for is_argument, params in ((True, schema.arguments), (False, schema.returns))
        for p in params
    ]


class OthersOperator(Operator):
    def check(self, definition: Definition) -> None:
        if not definition.defined_by:
            raise RuntimeError(
                f"{self.name} is another library's in this process; restart Python without that one"
            )
        importlib.import_module(definition.defined_by)
        if not (existing := private.find_operator(self.name)):
            raise RuntimeError(
                f"{self.name} must be defined by {definition.defined_by}, but that has no such operator"
            )
        if _plain(schema := private.schema_of(existing)) != _plain(definition.signature.schema):
            raise RuntimeError(
                f"{definition.defined_by} defines\n    {schema}\n"
                f"so its entry cannot say\n    {definition.signature.schema}"
            )

    def define(self) -> None:
        self.defined, self.public = True, private.defined_operator(self.name)
        self.twin, self.call_twin = self.public, self.call_public
        self.libraries, self.earlier = [private.lasting_library(self.namespace, "FRAGMENT")], {}
        for key in _DEVICES:
            with contextlib.suppress(RuntimeError):  # it has no kernel there
                self.earlier[key] = torch.library.get_kernel(self.public, key)
        self.decomposes = private.has_kernel(self.name, "CompositeImplicitAutograd")
        self.differentiated = {
            key for key in _DEVICES for own in ("", key) if private.has_kernel(self.name, f"Autograd{own}")
        }
        if lowered_schema(self.definition):
            self.lowered = LoweredOperator(f"{TWIN_PREFIX}_{self.namespace}", self.definition, self.slot)
        if self.definition.describe and not private.has_fake(self.public):
            torch.library.register_fake(self.name, self.fake, lib=self.libraries[0])

    def wanted_kernels(self) -> dict[tuple[str, str], Callable[..., Any] | None]:
        """Beside a new kernel, PyTorch would drop a gradient that came from the old one's own calls."""
        moved = self.definition.backends
        kernels: dict[str, Any] = dict.fromkeys(moved, self.call_lowered if self.lowered else None)
        kernels |= {f"Autograd{key}": self.before_the_kernel for key in {*moved} - self.differentiated}
        return {(self.namespace, key): kernel for key, kernel in kernels.items()}

    def before_the_kernel(self, *args: Any, **kwargs: Any) -> Any:
        if not (private.in_dual_level() or private.needs_grad(args, kwargs)):
            with private.below_autograd():
                return self.public(*args, **kwargs)
        if self.decomposes:
            return self.public.decompose(*args, **kwargs)
        raise RuntimeError(
            f"{self.name}: an input requires grad, but {self.definition.defined_by} gives the operator no "
            "gradient. Call it under torch.no_grad(), or add one with torch.library.register_autograd."
        )

    def previous(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the kernel that the operator had before."""
        signature = self.definition.signature
        device = signature.device(signature.bind(args, kwargs))
        if (key := abi.BACKENDS[device_kind(device)]) not in self.earlier:
            raise RuntimeError(f"{self.name} had no kernel for {device.type}")
        return private.call_found_kernel(self.earlier[key], key, args, kwargs)

"""Other projects' operator names and schemas, over Ferrule's operators."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterable

import torch

from ferrule._runtime.imports import after_import
from ferrule._torch import define, inductor, private, registry
from ferrule._torch.operator import COMPOSITE
from ferrule.compat import ascend, cann, executorch, llama
from ferrule.compat.adapter import Adapter, Namespace
from ferrule.compat.cann import inplace_partial_rotary_mul

__all__ = ["NAMESPACES", "inplace_partial_rotary_mul", "install"]

_TABLES = {
    "llama": llama.NAMESPACE,
    "executorch": executorch.NAMESPACE,
    "_C_ascend": ascend.NAMESPACE,
    "cann_ops_transformer": cann.NAMESPACE,
}
NAMESPACES = tuple(_TABLES)

_installed: set[str] = set()
_libraries: list[torch.library.Library] = []


def _load_real_package(namespace: str, table: Namespace) -> bool:
    """Its C++ aborts the process if it finds its operators defined already, so it has to go first."""
    if importlib.util.find_spec(table.real_module.partition(".")[0]) is None:
        return True
    try:
        importlib.import_module(table.real_module)
    except Exception as error:
        warnings.warn(
            f"{namespace}:: is left alone, since {table.real_module} is installed but does not load: "
            f"{error!r}",
            stacklevel=3,
        )
        return False
    return True


def _no_gradient(name: str) -> None:
    raise RuntimeError(f"{name} has no backward formula")


def _define_own(name: str, schema: str, adapter: Adapter) -> None:
    # Upstream's callers export models whose parameters require grad, so these raise only in backward.
    op = define.define_operator(
        schema, adapter.function, adapter.tags, "", True, lambda: _no_gradient(name), adapter.only_read
    )
    if adapter.only_read:
        # Going by the schema, the compiler would copy those arguments and write them back.
        _libraries.append(private.lasting_library(op.namespace, "FRAGMENT"))
        private.functionalize_as(op, adapter.function, _libraries[-1], in_export=False)
    if adapter.writes_unmarked:
        torch.fx.node.has_side_effect(op)
    if adapter.lowering:
        after_import(inductor.MODULE, functools.partial(inductor.lower_as, op, adapter.lowering))


def _complete(op: private.OpOverload, adapter: Adapter) -> None:
    if not any(private.has_kernel(op.name(), key) for key in ("CPU", COMPOSITE, "CompositeImplicitAutograd")):
        _libraries.append(private.lasting_library(op.namespace, "FRAGMENT"))
        _libraries[-1].impl(op, adapter.function, "CPU")
    define.register_fake_if_missing(op.name(), adapter.function)


def _install(namespace: str, table: Namespace) -> None:
    found = []
    for adapter in table.adapters:
        schema = f"{namespace}::{adapter.schema}"
        name = schema.partition("(")[0]
        op = private.find_operator(name)
        if op is not None and str(private.schema_of(op)) != str(private.parse_schema(schema)):
            raise RuntimeError(
                f"{name} is already defined as\n    {private.schema_of(op)}\nwhich differs from\n    {schema}"
            )
        found.append((name, schema, adapter, op))
    for name, schema, adapter, op in found:
        if op is None:
            _define_own(name, schema, adapter)
        else:
            _complete(op, adapter)


def install(namespaces: Iterable[str] | str | None = None) -> None:
    """Provide the operators of `namespaces`, by default all of NAMESPACES. Calling it again changes nothing.

    Where the real package is installed its operators are loaded, and get only what they lack.
    """
    chosen = list(
        NAMESPACES if namespaces is None else [namespaces] if isinstance(namespaces, str) else namespaces
    )
    for namespace in chosen:
        if namespace not in _TABLES:
            raise ValueError(f"install: namespaces must be among {', '.join(NAMESPACES)}, got {namespace!r}")
    with registry.lock:
        for namespace in chosen:
            if namespace not in _installed and _load_real_package(namespace, _TABLES[namespace]):
                _install(namespace, _TABLES[namespace])
                _installed.add(namespace)

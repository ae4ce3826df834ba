"""Finding, defining and calling operators."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
from torch._ops import OpOverload

parse_schema = torch._C.parse_schema


def operators_in(namespace: str) -> list[OpOverload]:
    names = sorted(torch._C._dispatch_get_all_op_names())
    return [op for name in names if name.startswith(f"{namespace}::") and (op := find_operator(name))]


def key_shardings_by_every_argument(op: OpOverload) -> None:
    """DTensor would remember results' sizes by only those from the first int on."""
    home: Any = sys.modules["torch.distributed.tensor"]
    keys = home.DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op]
    keys.static_argnum, keys.static_kwargkey = (
        0,
        [a.name for a in op._schema.arguments if a.kwarg_only] or None,
    )


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that its schema marks as written."""
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ())
        if argument.alias_info and argument.alias_info.is_write
    ]


def parameter_names(name: str) -> list[list[str]]:
    """Of each overload of "ns::op"."""
    return [[a.name for a in schema.arguments] for schema in torch._C._jit_get_schemas_for_operator(name)]


def schema_of(op: OpOverload) -> Any:
    return op._schema


def entry_point(op: Any) -> Callable[..., Any]:
    """What calling an operator or its packet does, less one Python frame."""
    return op._op


def boxed_call(op: OpOverload) -> Callable[..., Any]:
    """Calls the operator without looking for __torch_function__, which is an eighth of a small call."""
    return functools.partial(torch._C._dispatch_call_boxed, op._handle)


def set_entry_point(op: Any, function: Callable[..., Any]) -> None:
    op._op = function
    if isinstance(op, torch._ops.OpOverloadPacket):  # TorchScript knows an operator by this function
        script_as(function, op._qualified_op_name)


_scripted: set[Callable[..., Any]] = set()  # kept for good, since TorchScript knows each by its address


def script_as(function: Callable[..., Any], name: str) -> None:
    """Has TorchScript compile a call of the function as one of the operator "ns::op"."""
    _scripted.add(function)
    torch.jit._builtins._register_builtin(function, name)


def find_operator(name: str) -> OpOverload | None:
    """The operator named "ns::op" or "ns::op.overload", if it is defined."""
    qualified, _, overload = name.partition(".")
    namespace, _, short = qualified.partition("::")
    overload = "" if overload == "default" else overload
    if not any(
        schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(qualified)
    ):
        return None
    packet = getattr(getattr(torch.ops, namespace), short)
    if (overload or "default") not in packet.overloads():
        torch._ops._refresh_packet(packet)
    # Not getattr: an overload may share its name with an attribute of the packet.
    found = vars(packet).get(overload or "default")
    return found if isinstance(found, OpOverload) else packet.__getattr__(overload or "default")


def defined_operator(name: str) -> OpOverload:
    found = find_operator(name)
    assert found is not None, name
    return found


def lasting_library(namespace: str, kind: str, key: str = "") -> torch.library.Library:
    """PyTorch undoes a library's registrations at exit, while daemon threads and `atexit` may still call."""
    library = torch.library.Library(namespace, kind, key)
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.atexit = False
    return library


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def keys_of_other_kernels(name: str) -> list[str]:
    """Those that were registered neither by the bridge nor through `lasting_library`, which defined it."""
    dump = torch._C._dispatch_dump(name)
    ours = {"registered at ferrule:0", *re.findall(r"^debug: (.*)", dump, re.MULTILINE)}
    kernels = re.findall(r"^(\w+)(?:\[alias\])?: (.*?) :: .* \]$", dump, re.MULTILINE)
    return [key for key, place in kernels if place not in ours]


def has_fake(op: OpOverload) -> bool:
    name = op.name()
    registered = torch._library.simple_registry.singleton.find(name).fake_impl.kernel is not None
    return registered or has_kernel(name, "Meta") or has_kernel(name, "CompositeImplicitAutograd")


def accepts(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        torch._C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)
    except RuntimeError:
        return False
    return True


def unregister(library: torch.library.Library) -> None:
    library._destroy()


OPERATORS_HOME = OpOverload.__module__

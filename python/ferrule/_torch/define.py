"""Operators and fake kernels from Python alone."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import digests, owners, private, registry
from ferrule._torch.definition import Definition, Formula, Function
from ferrule._torch.fake import untraceable
from ferrule._torch.signature import Signature, tensors

_CODES = {
    "Tensor": "T",
    "int": "i",
    "float": "f",
    "bool": "b",
    "str": "s",
    "ScalarType": "d",
    "Device": "D",
    "number": "f",
    "Scalar": "f",
}
_fakes: list[torch.library.Library] = []


def _type_code(kind: Any) -> str:
    """For the hooks. A type that they cannot show appears as 0."""
    if isinstance(kind, torch.OptionalType | torch.ListType):
        return ("?" if isinstance(kind, torch.OptionalType) else "[") + _type_code(kind.getElementType())
    return _CODES.get(str(kind), "e")


def _descriptor(name: str, text: str, schema: Any, only_read: tuple[str, ...]) -> abi.Op:
    def param(declared: Any, fallback_name: str, is_result: bool) -> abi.Param:
        alias = declared.alias_info
        sources = [
            i
            for i, a in enumerate(schema.arguments)
            if alias and a.alias_info and a.alias_info.before_set & alias.before_set
        ]
        if is_result:
            flags = abi.VIEW if alias and not alias.is_write else 0
        else:
            written = alias and alias.is_write and declared.name not in only_read
            flags = (abi.WRITTEN | abi.OUT * declared.kwarg_only) if written else 0
        argument = sources[0] if is_result and sources else -1
        return abi.Param(
            (declared.name or fallback_name).encode(),
            _type_code(declared.real_type).encode(),
            flags,
            argument=argument,
        )

    arguments = [param(argument, "", False) for argument in schema.arguments]
    results = [
        param(result, f"out{i}" if len(schema.returns) > 1 else "out", True)
        for i, result in enumerate(schema.returns)
    ]
    arrays = [(abi.Param * len(params))(*params) for params in (arguments, results)]
    return abi.Op(
        1,
        0,
        name.encode(),
        name.partition("::")[2].encode(),
        text.encode(),
        *arrays,
        len(arguments),
        len(results),
    )


def _refuse_captured_gradients(function: Function) -> None:
    found: dict[str, Any] = {"function": function, "self": getattr(function, "__self__", None)}
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        found |= {**variables.globals, **variables.nonlocals}
    for name, value in found.items():
        if any(
            t.requires_grad
            for t in (value.parameters() if isinstance(value, torch.nn.Module) else tensors(value))
        ):
            raise ValueError(
                f"define: `{name}` requires grad, but only arguments get gradients; pass it as one"
            )


def define_operator(
    schema: str,
    function: Function,
    tags: tuple[str, ...],
    digest: str,
    differentiable: bool,
    backward: Function | None = None,
    only_read: tuple[str, ...] = (),
) -> private.OpOverload:
    """`backward` takes no arguments and gives every gradient; None means through `function`.
    `only_read` names arguments that are not written, whatever the schema says."""
    parsed = private.parse_schema(schema)
    name = parsed.name + (f".{parsed.overload_name}" if parsed.overload_name else "")
    native = _descriptor(name, schema.partition("::")[2].strip(), parsed, only_read)
    signature = Signature(native)

    def fake(*args: Any, **kwargs: Any) -> Any:
        results = signature.unpack(function(*args, **kwargs))
        return signature.pack(signature.fresh(results, [args, list(kwargs.values())]))

    inputs = tuple(param.name for param in signature.arguments if param.holds_tensors)
    formulas = (Formula(inputs, (), backward),) if differentiable else ()
    registry.install(
        [
            Definition(
                native,
                signature,
                digest,
                formulas=formulas,
                reference=function,
                fake=fake,
                tags=tags,
                has_contract=False,
            )
        ]
    )
    return registry.operator_named(name).public


def define(
    schema: str,
    function: Function,
    *,
    tags: Iterable[torch.Tag | str] | torch.Tag | str = (),
    differentiable: bool = False,
    doc: str | None = None,
) -> private.OpOverload:
    """Make an operator of a PyTorch function: define("ns::double(Tensor x) -> Tensor", lambda x: 2 * x).

    A call runs the function once. Tracing runs it on tensors that have no data, to find the results' shapes.
    With `differentiable`, backward runs it again under autograd, so it must not draw random numbers.
    `doc` becomes the operator's docstring.
    """
    parsed = private.parse_schema(schema)
    if "::" not in parsed.name:
        raise ValueError(
            f"define: the schema must name a namespace, as in ns::{parsed.name}(...), got {schema!r}"
        )
    if not callable(function):
        raise TypeError(f"define: function must be callable, got {type(function).__name__}")
    if not isinstance(doc, str | None):
        raise TypeError(f"define: doc must be a str, got {type(doc).__name__}")
    names = tuple(
        tag if isinstance(tag, str) else tag.name
        for tag in ([tags] if isinstance(tags, torch.Tag | str) else tags)
    )
    for name in names:
        if name not in torch.Tag.__members__:
            raise ValueError(f"define: {name!r} is not a torch.Tag")
    if differentiable:
        _refuse_captured_gradients(function)
    name = parsed.name + (f".{parsed.overload_name}" if parsed.overload_name else "")
    digest = f"{digests.of_function(function)}{differentiable}"
    with owners.claiming([name], owners.Owner(None, owners.calling_module()), digest):
        op = define_operator(schema, function, names, digest, differentiable)
    if doc is not None:
        op.__doc__ = op.overloadpacket.__doc__ = doc
    return op


def register_fake_if_missing(name: str, function: Function) -> bool:
    """Give the operator "ns::op" or "ns::op.overload" a fake, unless it has one. Says whether it did."""
    with registry.lock:
        op = private.find_operator(name) if "::" in name else None
        if op is None:
            raise ValueError(
                f"register_fake_if_missing: no operator is named {name!r}; load its library first"
            )
        own = registry.operator_named(op.name())
        if own.defined and untraceable(own.definition):
            registry.install(
                [
                    dataclasses.replace(
                        own.declared,
                        fake=function,
                        digest=own.declared.digest + digests.of_function(function),
                    )
                ]
            )
            return True
        if private.has_fake(op):
            return False
        _fakes.append(private.lasting_library(op.namespace, "FRAGMENT"))
        torch.library.register_fake(op.name(), function, lib=_fakes[-1])
        return True

"""Operators and fake kernels from Python alone."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import marshal
import types
import uuid
from collections.abc import Iterable
from typing import Any

import torch

from ferrule import _native, _operator, _private
from ferrule._definition import Definition, Formula, Function
from ferrule._fake import untraceable
from ferrule._signature import Signature, tensors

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


def _descriptor(name: str, text: str, schema: Any, only_read: tuple[str, ...]) -> _native.Op:
    def param(declared: Any, fallback_name: str, is_result: bool) -> _native.Param:
        alias = declared.alias_info
        sources = [
            i
            for i, a in enumerate(schema.arguments)
            if alias and a.alias_info and a.alias_info.before_set & alias.before_set
        ]
        if is_result:
            flags = _native.VIEW if alias and not alias.is_write else 0
        else:
            written = alias and alias.is_write and declared.name not in only_read
            flags = (_native.WRITTEN | _native.OUT * declared.kwarg_only) if written else 0
        argument = sources[0] if is_result and sources else -1
        return _native.Param(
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
    arrays = [(_native.Param * len(params))(*params) for params in (arguments, results)]
    return _native.Op(
        1,
        0,
        name.encode(),
        name.partition("::")[2].encode(),
        text.encode(),
        *arrays,
        len(arguments),
        len(results),
    )


def _digest(function: Function) -> str:
    """Where the code alone does not decide what the function does, no compiled graph is reused."""
    plain = (
        isinstance(function, types.FunctionType) and not function.__closure__ and not function.__defaults__
    )
    if plain and all(
        isinstance(function.__globals__.get(name, torch), types.ModuleType)
        for name in function.__code__.co_names
    ):
        return hashlib.sha256(marshal.dumps(function.__code__)).hexdigest()
    return uuid.uuid4().hex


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
) -> _private.OpOverload:
    """`backward` takes no arguments and gives every gradient; None means through `function`.
    `only_read` names arguments that are not written, whatever the schema says."""
    parsed = _private.parse_schema(schema)
    name = parsed.name + (f".{parsed.overload_name}" if parsed.overload_name else "")
    native = _descriptor(name, schema.partition("::")[2].strip(), parsed, only_read)
    signature = Signature(native)

    def fake(*args: Any, **kwargs: Any) -> Any:
        results = signature.unpack(function(*args, **kwargs))
        return signature.pack(signature.fresh(results, [args, list(kwargs.values())]))

    inputs = tuple(param.name for param in signature.arguments if param.holds_tensors)
    formulas = (Formula(inputs, (), backward),) if differentiable else ()
    _operator.install(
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
    return _operator.operator_named(name).public


def define(
    schema: str,
    function: Function,
    *,
    tags: Iterable[torch.Tag | str] | torch.Tag | str = (),
    differentiable: bool = False,
) -> _private.OpOverload:
    """Make an operator of a PyTorch function: define("ns::double(Tensor x) -> Tensor", lambda x: 2 * x).

    A call runs the function once. Tracing runs it on tensors that have no data, to find the results' shapes.
    With `differentiable`, backward runs it again under autograd, so it must not draw random numbers.
    """
    parsed = _private.parse_schema(schema)
    if "::" not in parsed.name:
        raise ValueError(
            f"define: the schema must name a namespace, as in ns::{parsed.name}(...), got {schema!r}"
        )
    if not callable(function):
        raise TypeError(f"define: function must be callable, got {type(function).__name__}")
    names = tuple(
        tag if isinstance(tag, str) else tag.name
        for tag in ([tags] if isinstance(tags, torch.Tag | str) else tags)
    )
    for name in names:
        if name not in torch.Tag.__members__:
            raise ValueError(f"define: {name!r} is not a torch.Tag")
    if differentiable:
        _refuse_captured_gradients(function)
    return define_operator(schema, function, names, f"{_digest(function)}{differentiable}", differentiable)


def register_fake_if_missing(name: str, function: Function) -> bool:
    """Give the operator "ns::op" or "ns::op.overload" a fake, unless it has one. Says whether it did."""
    with _operator.lock:
        op = _private.find_operator(name) if "::" in name else None
        if op is None:
            raise ValueError(
                f"register_fake_if_missing: no operator is named {name!r}; load its library first"
            )
        own = _operator.operator_named(op.name())
        if own.defined and untraceable(own.definition):
            _operator.install(
                [
                    dataclasses.replace(
                        own.definition, fake=function, digest=own.definition.digest + _digest(function)
                    )
                ]
            )
            return True
        if _private.has_fake(op):
            return False
        _fakes.append(torch.library.Library(op.namespace, "FRAGMENT"))
        torch.library.register_fake(op.name(), function, lib=_fakes[-1])
        return True

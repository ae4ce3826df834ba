"""PyTorch's C ABI carries neither a Scalar nor a Generator. So an operator that has one gets a Python kernel,
which turns each into the words of its struct, and calls a private operator that takes those as an `int[]`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ferrule._runtime import abi
from ferrule._runtime.operators import Param, decode_scalar
from ferrule._torch import bridge, encoding, private, random
from ferrule._torch.definition import Definition

_Words = ctypes.c_int64 * (ctypes.sizeof(abi.Scalar) // 8)


def lowered_schema(definition: Definition, is_needed: bool = False) -> str:
    """That of the private operator, or "" if none is needed."""
    if not (definition.has_contract or is_needed):
        return ""
    with bridge.context() as ctx:
        schema = bridge.lib.fr_torch_lowered_schema(ctx, ctypes.byref(definition.native), is_needed)
        ctx.check(schema is None)
    return schema.decode()


def _map_scalars(function: Callable[[Any], Any], code: str, value: Any) -> Any:
    code = code.removeprefix("?")
    if value is None or not code.endswith("S"):
        return value
    return function(value) if code == "S" else [_map_scalars(function, code[1:], item) for item in value]


def _to_words(value: Any) -> list[int]:
    return list(_Words.from_buffer_copy(encoding.encode_scalar(value)))


def _from_words(words: list[int]) -> Any:
    return decode_scalar(abi.Scalar.from_buffer_copy(_Words(*words)))


class LoweredOperator:
    def __init__(self, namespace: str, definition: Definition, slot: int) -> None:
        name = definition.name.partition("::")[2]
        self.library = private.lasting_library(namespace, "FRAGMENT")
        self.library.define(lowered_schema(definition, is_needed=True))
        self.op = private.defined_operator(f"{namespace}::{name}")
        with bridge.context() as ctx:
            names = (text.encode() for text in (namespace, name, abi.BACKENDS[-1]))
            ctx.check(not bridge.lib.fr_torch_register(ctx, slot, *names))

    def __call__(self, definition: Definition, values: list[Any]) -> Any:
        signature = definition.signature

        def lower(param: Param, value: Any) -> Any:
            if param.code == "G":
                return random.draw(value, signature.device(values))
            return _map_scalars(_to_words, param.code, value)

        # The runtime picks the device's kernel itself, so any key will do.
        returned = private.call_kernel(self.op, "CPU", list(map(lower, signature.arguments, values)))
        pairs = zip(signature.results, signature.unpack(returned), strict=True)
        return signature.pack([_map_scalars(_from_words, param.code, value) for param, value in pairs])

"""A call as a node of XLA's or ONNX's graph. src/hosts/node/node.h has the form."""

from __future__ import annotations

import ctypes as c
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule._build.paths import shared_object
from ferrule._runtime import abi
from ferrule._runtime.abi import pointer, status, text
from ferrule._runtime.operators import Param

HOSTS = str(shared_object("ferrule_hosts"))


@functools.cache
def hosts() -> c.CDLL:
    """Its calls keep the GIL."""
    return abi.declare(
        c.PyDLL(HOSTS),
        fr_check_hostable=[status, pointer, pointer],
        fr_trace_node=[status, pointer, pointer, text, pointer, c.c_int64, pointer, pointer],
        fr_xla_add=[c.c_bool, text, pointer],
        fr_onnx_choose=[None, pointer],
        fr_numpy_start=[status, pointer, c.c_int64, c.py_object, c.py_object, c.py_object],
        fr_numpy_function=[c.py_object, text, text, c.py_object, c.py_object],
    )


@dataclass(frozen=True)
class Input:
    """Stands for one of the node's inputs."""

    index: int


def inputs_in(value: Any) -> Iterator[int]:
    if isinstance(value, Input):
        yield value.index
    for item in value if isinstance(value, list | tuple) else ():
        yield from inputs_in(item)


def map_inputs(function: Callable[[int], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_inputs(function, item) for item in value]
    return function(value.index) if isinstance(value, Input) else value


def _text(code: str, value: Any, subject: str) -> str:
    code = code.removeprefix("?")
    if value is None or isinstance(value, Input):
        return "None" if value is None else f"%{value.index}"
    if code[0] == "[":
        return f"[{', '.join(_text(code[1:], item, subject) for item in value)}]"
    if code == "s":
        if "\0" in value:
            raise ValueError(f"{subject} must not contain a NUL character")
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    if code != "f" and isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{subject} must fit in 64 bits")
    return str(float(value) if code == "f" else value)


def arguments_text(label: str, params: Sequence[Param], values: Sequence[Any]) -> str:
    """Of plain values, in which a dtype or a device prints as its name."""
    pairs = zip(params, values, strict=True)
    return ", ".join(f"{p.name}={_text(p.code, value, f'{label}: {p.name}')}" for p, value in pairs)


def obstacle(native: abi.Op, arguments: Sequence[Param], results: Sequence[Param]) -> str | None:
    """Why the operator cannot be a node."""
    if not (native.kernels[0] or native.kernels[-1]):
        return "it has no C kernel for the CPU"
    if native.flags & abi.RANDOM and not any(p.code[-1] == "G" for p in arguments):
        return "equal calls of it give other results, and a graph would merge them; give it a Generator"
    for param in arguments:
        if param.flags & abi.HANDLE:
            return f"it keeps state behind {param.name}, and a graph may merge or repeat its calls"
        if param.flags & abi.NOCOPY and param.layout == abi.CHANNELS_LAST:
            return f"{param.name} must be channels_last with no copy, and a graph's tensors are contiguous"
    for result in results:
        if not result.holds_tensors:
            return f"its result {result.name} is not a tensor"
    return None if results or any(p.written for p in arguments) else "it neither returns nor writes a tensor"

"""An operator's arguments and results, as Python needs them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._runtime.operators import params_of
from ferrule._torch import private

# By PyTorch's number, which is how a schema holds a default.
_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16"
)


def _default(argument: Any, code: str) -> Any:
    value = argument.default_value
    if value is not None and code.endswith("d"):
        return getattr(torch, _DTYPES.split()[value])
    if value is not None and code.endswith("e"):
        return torch.strided if "Layout" in str(argument.real_type) else torch.contiguous_format
    return value


def _priority(device: torch.device) -> int:
    """Among mixed devices, the dispatcher's choice."""
    if device.type == torch.device("privateuseone").type:
        return 3
    return {"cpu": 0, "cuda": 1, "meta": 4}.get(device.type, 2)


class Signature:
    def __init__(self, op: abi.Op) -> None:
        self.label: str = op.label.decode()
        self.schema = private.parse_schema(op.schema.decode())
        self.arguments = params_of(op.arguments, op.argument_count)
        self.results = params_of(op.results, op.result_count)
        declared = self.schema.arguments
        self.positional = sum(not argument.kwarg_only for argument in declared)
        self.defaults = [_default(a, p.code) for a, p in zip(declared, self.arguments, strict=True)]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument in schema order. The dispatcher leaves out those that equal their defaults."""
        rest = range(len(args), len(self.arguments))
        return [*args, *(kwargs.get(self.arguments[i].name, self.defaults[i]) for i in rest)]

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inverse of bind. `values` may stop short of the outs."""
        keywords = zip(self.arguments[self.positional :], values[self.positional :], strict=False)
        return values[: self.positional], {param.name: value for param, value in keywords}

    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Python's `input=` and `out=(a, b)`, under the schema's names."""
        keywords, outs = dict(kwargs), [param.name for param in self.arguments if param.is_out]
        if "input" in keywords and "self" not in keywords and all(p.name != "input" for p in self.arguments):
            keywords["self"] = keywords.pop("input")
        given = keywords.get("out")
        if (
            len(outs) > 1
            and isinstance(given, tuple | list)
            and len(given) == len(outs)
            and not keywords.keys() & {*outs} - {"out"}
        ):
            keywords.update(zip(outs, keywords.pop("out"), strict=True))
        return keywords

    def device(self, values: Sequence[Any]) -> torch.device:
        """Where the results live: the runtime's rule."""
        pairs = list(zip(self.arguments, values, strict=True))
        for param, value in pairs:
            if param.flags & abi.GUARD and not param.holds_tensors and value is not None:
                return torch.device(value)
        pairs.sort(key=lambda pair: (not pair[0].flags & abi.GUARD, not pair[0].is_out))
        devices = [t.device for _, value in pairs for t in tensors(value)]
        return max(devices, key=_priority, default=torch.device("cpu"))

    def fresh(self, results: Sequence[Any], inputs: Any) -> list[Any]:
        """Copies each result that the schema says is new, but is a view or shares its memory."""
        taken = storages(inputs)

        def own(t: torch.Tensor) -> torch.Tensor:
            t = t if private.view_base(t) is None and private.storage_of(t) not in taken else t.clone()
            taken.add(private.storage_of(t))
            return t

        pairs = zip(self.results, results, strict=True)
        return [map_tensors(own, result) if param.argument < 0 else result for param, result in pairs]

    def pack(self, results: Sequence[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def unpack(self, returned: Any, count: int | None = None) -> list[Any]:
        count = len(self.results) if count is None else count
        if count <= 1:
            return [returned] * count
        if not isinstance(returned, tuple | list) or len(returned) != count:
            raise RuntimeError(f"{self.label}: expected {count} results, got {type(returned).__name__}")
        return list(returned)


def without_defaults(schema: str) -> str:
    """With no defaults and no keywords, which PyTorch is slow to look up."""
    return re.sub(r"""=(?:"(?:\\.|[^"\\])*"|\[.*?\]|[^,)]*)|(?<=[( ])\*, """, "", schema)


def tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in an argument: none, one or a list."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(function: Any, value: Any) -> Any:
    if isinstance(value, list | tuple) and tensors(value):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def storages(value: Any) -> set[int]:
    return set(map(private.storage_of, tensors(value)))


def apart_from(
    taken: set[int], value: Any, copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
) -> Any:
    """`value`, with a copy in place of each tensor whose storage is among those taken."""
    return map_tensors(lambda t: copy(t) if private.storage_of(t) in taken else t, value) if taken else value

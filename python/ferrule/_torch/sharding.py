"""DTensor's rule: an operator runs on replicas, or on shards of dimensions that `one_call` treats apart."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.operator import Operator
from ferrule._torch.signature import map_tensors, tensors


def _is_spec(value: Any) -> bool:
    return hasattr(value, "placements")


def _as_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_as_meta, value)]
    return (
        torch.empty(value.shape, dtype=value.tensor_meta.dtype, device="meta") if _is_spec(value) else value
    )


def _takes_a_shard(definition: Definition, values: list[Any], dim: int) -> bool:
    """Another argument may be tied to that dimension too, or a clause."""

    def longer(t: torch.Tensor) -> torch.Tensor:
        return t.new_empty([size + (d == dim) for d, size in enumerate(t.shape)])

    params = definition.signature.arguments
    changed = [
        map_tensors(longer, v) if p.name in definition.batchable else v
        for p, v in zip(params, values, strict=True)
    ]
    try:
        check_shapes(definition.native, params, changed)
    except RuntimeError:
        return False
    return True


def _choices(op: Operator, *args: Any, **kwargs: Any) -> list[tuple[list[Any], list[Any]]]:
    home, definition = importlib.import_module("torch.distributed.tensor"), op.definition
    signature, given = definition.signature, definition.signature.bind(args, kwargs)
    if definition.is_random:
        raise NotImplementedError(
            f"{signature.label}: its replicas would draw other numbers; call it on x.to_local()"
        )
    values, whole, choices = [*map(_as_meta, given)], home.Replicate(), []
    if definition.has_contract:
        check_shapes(definition.native, signature.arguments, values)
    dims = range(len(definition.run(*values) or ()) if definition.run else 0)
    made = signature.unpack(op.fake(*(split := signature.split(values))[0], **split[1]))
    for p, value, spec in zip(signature.arguments, values, given, strict=True):
        if p.written and _is_spec(spec) and value.shape != spec.shape:
            raise RuntimeError(
                f"{signature.label}: {p.name} is a DTensor, so it must have the sizes {list(value.shape)} "
                f"already, got {list(spec.shape)}"
            )
    for place in (whole, *(home.Shard(d) for d in dims if _takes_a_shard(definition, values, d))):
        pairs = [
            (p, place if p.name in definition.batchable else whole, spec)
            for p, value in zip(signature.arguments, given, strict=True)
            for spec in (value if isinstance(value, list | tuple) else [value])
            if _is_spec(spec)
        ]
        # A written tensor that moved would be a copy, and DTensor never moves a keyword argument.
        if all({*spec.placements} == {own} for p, own, spec in pairs if p.written or p.flags & abi.KEYWORD):
            choices.append(
                ([place if tensors(result) else None for result in made], [own for _, own, _ in pairs])
            )
    if not choices:
        raise RuntimeError(
            f"{signature.label}: a DTensor that it writes or takes only by keyword must be replicated, or "
            "sharded along a dimension that `vmap: one_call` treats apart"
        )
    return choices


def register(op: Operator) -> None:
    """A rule of the user's own takes its place."""
    if torch.distributed.is_available():
        home = importlib.import_module("torch.distributed.tensor.experimental")
        home.register_sharding(op.public)(functools.partial(_choices, op))
        private.key_shardings_by_every_argument(op.public)

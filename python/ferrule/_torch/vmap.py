"""The batching rule of every declared operator: a loop, or by request one call or a rule of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._torch import private
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.signature import map_tensors, tensors

_Call = Callable[..., Any]


class Info(NamedTuple):
    """As torch.library.register_vmap gives it to a rule."""

    batch_size: int
    randomness: str


def _pairwise(function: Callable[[Any, Any], Any], value: Any, dims: Any) -> Any:
    """Over the tensors of an argument or a result, each with its batch dimension."""
    if isinstance(value, list | tuple) and tensors(value):
        each = dims if isinstance(dims, list | tuple) else [dims] * len(value)
        return [_pairwise(function, *pair) for pair in zip(value, each, strict=True)]
    return function(value, dims) if isinstance(value, Tensor) else value


def _is_batched(dims: Any) -> bool:
    return any(map(_is_batched, dims)) if isinstance(dims, list) else dims is not None


def _for_one_call(
    definition: Definition, sample: list[Any], values: list[Any], dims: list[Any], size: int
) -> list[Any] | None:
    """The arguments with the batch in front, if the entry asks for that and its contract takes them."""
    params = definition.signature.arguments
    triples = list(zip(params, values, dims, strict=True))
    if not definition.batchable or any(
        _is_batched(dim) and p.name not in definition.batchable for p, _, dim in triples
    ):
        return None

    def leading(t: Tensor, dim: int | None) -> Tensor:
        return t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)

    whole = [_pairwise(leading, v, dim) if p.name in definition.batchable else v for p, v, dim in triples]
    # A sample that lacks a dimension must not borrow the batch's.
    check_shapes(definition.native, params, sample)
    try:
        check_shapes(definition.native, params, whole)
    except RuntimeError:
        return None
    return whole


def _in_a_loop(
    definition: Definition, call: _Call, values: list[Any], dims: list[Any], size: int
) -> list[Any]:
    signature = definition.signature
    if size == 0:
        raise RuntimeError(f"{signature.label}: vmap cannot loop over a batch of size 0")

    def sample(index: int) -> list[Any]:
        def select(t: Tensor, dim: int | None) -> Tensor:
            return t if dim is None else t.select(dim, index)

        return signature.unpack(call(*(_pairwise(select, *pair) for pair in zip(values, dims, strict=True))))

    def stacked(items: Sequence[Any]) -> Any:
        if isinstance(items[0], list | tuple) and len({*map(len, items)}) == 1:
            return [*map(stacked, zip(*items, strict=True))]
        if all(isinstance(item, Tensor) for item in items):
            return torch.stack(tuple(items))
        if tensors(items) or any(item != items[0] for item in items):
            raise RuntimeError(f"{signature.label}: under vmap, a result that is not a tensor must not vary")
        return items[0]

    columns = zip(signature.results, zip(*map(sample, range(size)), strict=True), strict=True)
    return [None if param.returns_argument else stacked(items) for param, items in columns]


def random_call(definition: Definition, call: _Call, given: list[Any]) -> Any:
    """Within vmap, whether or not an argument is batched."""
    level, _, randomness = private.innermost_vmap()
    if randomness == "error":
        raise RuntimeError(
            f"{definition.signature.label} draws random numbers, so give vmap its `randomness`: "
            '"different" or "same"'
        )
    with private.below_vmap_mode():
        if randomness == "different" and all(private.unbatched(t, level)[1] is None for t in tensors(given)):
            return batched_call(definition, call, given, even_if_unbatched=True)
        return call(*given)


def batched_call(
    definition: Definition, call: _Call, given: list[Any], even_if_unbatched: bool = False
) -> Any:
    signature, (level, size, randomness) = definition.signature, private.innermost_vmap()
    info = Info(size, randomness)
    values = [map_tensors(lambda t: private.unbatched(t, level)[0], value) for value in given]
    dims = [map_tensors(lambda t: private.unbatched(t, level)[1], v) if tensors(v) else None for v in given]
    with private.below_vmap():
        if not _is_batched(dims) and not even_if_unbatched:
            return call(*given)
        for param, value, dim in zip(signature.arguments, values, dims, strict=True):
            if param.written and tensors(_pairwise(lambda t, d: t if d is None else None, value, dim)):
                raise RuntimeError(
                    f"{signature.label}: {param.name} is written, so under vmap it must be batched too"
                )
        if definition.is_random and info.randomness == "same" and not definition.vmap:
            raise RuntimeError(f"{signature.label}: vmap cannot give its samples the same random numbers")
        if definition.vmap and _is_batched(dims):
            returned, places = definition.vmap(info, tuple(dims), *values)
            results = signature.unpack(returned)
            places = (
                places if len(results) > 1 and isinstance(places, list | tuple) else [places] * len(results)
            )
        else:
            whole = _for_one_call(definition, given, values, dims, size)
            results = (
                signature.unpack(call(*whole)) if whole else _in_a_loop(definition, call, values, dims, size)
            )
            places = [0] * len(results)

    def wrap(t: Tensor, dim: int | None) -> Tensor:
        return t if dim is None else private.batched(t, dim, level)

    triples = zip(signature.results, results, places, strict=True)
    return signature.pack(
        [given[p.argument] if p.returns_argument else _pairwise(wrap, *rest) for p, *rest in triples]
    )

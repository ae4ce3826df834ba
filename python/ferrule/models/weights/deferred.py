"""A checkpoint's matrix that stays in its file until it is packed.

transformers casts, stacks and transposes tensors as it loads them. Of these it only notes how."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._torch import private
from ferrule.models.weights.formats import PANEL
from ferrule.models.weights.view import each_tensor, refuse_writes

aten = torch.ops.aten


class Stored(NamedTuple):
    """A packed weight, apart from its layer."""

    data: Tensor
    format: str
    input_scales: Tensor | None = None
    input_order: Tensor | None = None  # the input that each packed column takes


# Packs some outputs and inputs of a matrix that is rounded already, with its own values. None if it cannot.
Packer = Callable[[slice, slice], Stored | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    like: Tensor  # on the meta device
    read: Callable[[], Tensor]  # the values, in a dtype that may be narrower
    packer: Packer | None = None
    is_rounded: bool = False  # it stays so when a change loses the packer
    is_flipped: bool = False  # the packer takes the last two dimensions the other way round
    item: Callable[[int], Any] | None = None  # one of a stack, without reading the others
    source: object = dataclasses.field(default_factory=object)  # which its views share


class Deferred(Tensor):
    recipe: Recipe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        refuse_writes(cls, func, args, kwargs)
        if func in (aten.cat.default, aten.stack.default) and all(isinstance(part, cls) for part in first):
            return _joined(func, first, *rest)
        if isinstance(first, cls) and func.is_view:
            return _view(first.recipe, func, rest, kwargs)
        if func in (aten._to_copy.default, aten.clone.default) and kwargs.get("device") in (
            None,
            first.device,
        ):
            return _copy(first.recipe, kwargs.get("dtype") or first.dtype, kwargs.get("memory_format"))
        if func is aten.embedding.default:
            return func(values_of(first), *rest).to(first.dtype)
        if func is aten.equal.default and place_of(first) == place_of(rest[0]):
            return True
        given = each_tensor(lambda t: values_of(t).to(t.dtype), [args, list(kwargs.values())])
        return func(*given[0], **dict(zip(kwargs, given[1], strict=True)))


def _of(recipe: Recipe) -> Deferred:
    tensor: Deferred = private.tensor_without_data(Deferred, recipe.like)
    tensor.recipe = recipe
    return tensor


def deferred(
    shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor], packer: Packer | None = None
) -> Deferred:
    return _of(Recipe(torch.empty(shape, dtype=dtype, device="meta"), read, packer, packer is not None))


def values_of(tensor: Tensor) -> Tensor:
    return tensor.recipe.read() if isinstance(tensor, Deferred) else tensor


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Tells which elements it has."""
    if isinstance(tensor, Deferred):
        return tensor.recipe.source, tensor.recipe.like.storage_offset(), tensor.shape
    return tensor.data_ptr(), tensor.shape


def is_rounded(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.recipe.is_rounded


def stored_form(tensor: Any) -> Stored | None:
    """Of rounded matrices, each [outputs, inputs]. None if they cannot be packed with their own values."""
    recipe: Recipe = tensor.recipe
    if recipe.packer and not recipe.is_flipped:
        return recipe.packer(slice(0, tensor.shape[-2]), slice(0, tensor.shape[-1]))
    return (
        _together(torch.stack, [stored_form(matrix) for matrix in map(recipe.item, range(len(tensor)))])
        if recipe.item
        else None
    )


def _together(join: Any, parts: Sequence[Stored | None]) -> Stored | None:
    plain = [part for part in parts if part and part.input_scales is None and part.input_order is None]
    if len(plain) < len(parts) or len({part.format for part in plain}) != 1:
        return None
    return Stored(join([part.data for part in plain]), plain[0].format)


def _copy(old: Recipe, dtype: torch.dtype, layout: torch.memory_format | None) -> Deferred:
    """A rounded weight keeps its own values, whatever the dtype that the model computes in."""

    def read() -> Tensor:
        values = old.read()
        is_exact = old.is_rounded or torch.promote_types(values.dtype, dtype) == dtype
        return values if is_exact else values.to(dtype)

    like, item = old.like.to(dtype, copy=True, memory_format=layout or torch.preserve_format), old.item
    own_item = (lambda index: item(index).to(dtype)) if item else None
    source = (
        old.source
        if like.stride() == old.like.stride() and not old.like.storage_offset() and old.is_rounded
        else object()
    )
    return _of(dataclasses.replace(old, like=like, read=read, item=own_item, source=source))


def _sliced(packer: Packer, dim: int, start: int, rows: slice, columns: slice) -> Stored | None:
    parts = [rows, columns]
    parts[dim] = slice(start + parts[dim].start, start + parts[dim].stop)
    return packer(*parts)


def _view(old: Recipe, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    like = func(old.like, *args, **kwargs)
    plain = dataclasses.replace(old, packer=None, item=None, is_flipped=False)

    def read() -> Any:
        return (aten.reshape if func is aten.view.default else func)(old.read(), *args, **kwargs)

    if not isinstance(like, Tensor):

        def piece(index: int, part: Tensor) -> Tensor:
            return _of(dataclasses.replace(plain, like=part, read=lambda: read()[index]))

        return [piece(*pair) for pair in enumerate(like)]
    new, geometry = dataclasses.replace(plain, like=like, read=read), (like.shape, like.stride())
    is_whole, item = like.storage_offset() == old.like.storage_offset(), old.item
    if is_whole and geometry == (old.like.shape, old.like.stride()) and func is not aten.transpose.int:
        new = old
    elif func is aten.select.int and args[0] == 0 and item:
        new = dataclasses.replace(item(args[1]).recipe, like=like, source=old.source)
    elif (
        like.ndim > 1
        and is_whole
        and old.like.ndim > 1
        and geometry == (old.like.mT.shape, old.like.mT.stride())
    ):
        flipped = (lambda index: item(index).mT) if item else None
        new = dataclasses.replace(new, packer=old.packer, is_flipped=not old.is_flipped, item=flipped)
    elif (
        func is aten.slice.Tensor and old.packer and like.ndim == 2 and len(args) == 3 and not old.is_flipped
    ):
        start = slice(*args[1:]).indices(old.like.shape[args[0]])[0]
        new = dataclasses.replace(new, packer=functools.partial(_sliced, old.packer, args[0], start))
    return _of(new)


def _joined(func: Any, parts: Sequence[Any], dim: int = 0) -> Deferred:
    recipes: list[Recipe] = [part.recipe for part in parts]
    like = func([recipe.like for recipe in recipes], dim)
    dim %= like.ndim

    def joined_item(index: int) -> Tensor:
        return func([part[index] for part in parts], dim - 1)

    def packer(rows: slice, columns: slice) -> Stored | None:
        is_whole = (rows, columns) == tuple(slice(0, size) for size in like.shape)
        return _together(torch.cat, [*map(stored_form, parts)]) if is_whole else None

    is_stack = func is aten.stack.default
    packs = not is_stack and (like.ndim, dim) == (2, 0) and not any(len(part) % PANEL for part in parts[:-1])
    return _of(
        Recipe(
            like,
            lambda: func([recipe.read() for recipe in recipes], dim),
            packer if packs else None,
            any(recipe.is_rounded for recipe in recipes),
            item=None if like.ndim != 3 else joined_item if dim else parts.__getitem__ if is_stack else None,
        )
    )

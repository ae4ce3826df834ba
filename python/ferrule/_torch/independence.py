"""Whether an operator keeps samples apart along a leading dimension.

A contract gives only sizes, and a softmax over dimension 0 has a leading `...` too. So each kind of call is
tried once, on a made-up sample among changing neighbours.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule._torch import encoding, private
from ferrule._torch.definition import Definition
from ferrule._torch.signature import map_tensors, tensors


class _Form(NamedTuple):
    """Of a tensor, in one sample."""

    sizes: tuple[int, ...]
    dtype: torch.dtype


def _outputs(definition: Definition, values: list[Any]) -> list[Tensor]:
    """Of a call that no hook sees, on copies."""
    signature, values = definition.signature, [map_tensors(torch.clone, value) for value in values]
    if {"CPU", "CompositeExplicitAutograd"} & {*definition.backends}:
        results = encoding.call_unhooked(definition.native, signature, values)
    else:
        assert definition.reference
        results = definition.call(definition.reference, values)
    return tensors([results, [v for p, v in zip(signature.arguments, values, strict=True) if p.written]])


def _floats(form: Any) -> Iterator[float]:
    if isinstance(form, float):
        yield form
    for item in form if type(form) is tuple else ():
        yield from _floats(item)


def _is_near(got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape:
        return False
    tolerance = 16 * torch.finfo(got.dtype).eps if got.is_floating_point() else 1e-6
    got, wanted = got.to(torch.complex128), wanted.to(torch.complex128)
    return bool((got - wanted).norm() <= min(tolerance, 0.02) * wanted.norm())


def _ignores_neighbours(definition: Definition, forms: tuple[Any, ...]) -> bool:
    generator = torch.Generator().manual_seed(0)
    flags = [param.name in definition.batchable for param in definition.signature.arguments]

    def random(sizes: tuple[int, ...], dtype: torch.dtype, scale: float = 1) -> Tensor:
        values = (torch.rand(sizes, generator=generator, dtype=torch.float64) + 0.5) * scale
        if dtype.is_floating_point or dtype.is_complex:
            return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        return (values % 2).to(dtype)

    def made(form: Any) -> Any:
        if isinstance(form, _Form):
            return random(*form)
        return [*map(made, form)] if isinstance(form, tuple) else form

    sample = [*map(made, forms)]

    def among_neighbours(scale: float) -> list[Tensor]:
        def stacked(t: Tensor) -> Tensor:
            return torch.stack([random(t.shape, t.dtype, scale), t, random(t.shape, t.dtype, scale)])

        values = [map_tensors(stacked, v) if flag else v for v, flag in zip(sample, flags, strict=True)]
        return [output[1] for output in _outputs(definition, values)]

    first = among_neighbours(3)
    if not all(_is_near(*pair) for pair in zip(first, _outputs(definition, sample), strict=True)):
        return False
    # Past any threshold that a float argument may be.
    large = 1e4 * max([1, *(abs(value) for value in _floats(forms) if abs(value) < 1e30)])
    for scale in (0, -1, large, -large):
        with contextlib.suppress(RuntimeError):  # its contract may refuse these
            if not all(map(torch.equal, first, among_neighbours(scale))):
                return False
    return True


@functools.lru_cache(4096)
def _verdict(definition: Definition, forms: tuple[Any, ...]) -> bool:
    with ThreadPoolExecutor(1) as pool:  # a thread that no mode or transform sees
        trial = pool.submit(_ignores_neighbours, definition, forms)
    return not trial.exception() and trial.result()


def treats_samples_apart(definition: Definition, values: list[Any], dims: list[Any]) -> bool:
    def form(value: Any, dim: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(form, value, dim if isinstance(dim, list) else [None] * len(value)))
        if not isinstance(value, Tensor):
            return private.hint(value)
        return _Form(tuple(private.hint(n) for d, n in enumerate(value.shape) if d != dim), value.dtype)

    return _verdict(definition, form(values, dims))

"""Real tensors for drawn arguments, in assorted layouts, each inside a buffer that shows stray writes."""

from __future__ import annotations

import contextlib
import functools
import random
from dataclasses import dataclass
from typing import Any

import torch

from ferrule._check.draw import ROUND, SMALL, Drawer, Drawn, Undrawable
from ferrule._runtime import abi
from ferrule._runtime.operators import Param
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.registry import operator_named
from ferrule._torch.signature import map_tensors

_BAND = 1024  # elements on each side
_CONTIGUOUS, _DENSE_LAST, _CHANNELS_LAST = range(3)
_MOST_ELEMENTS = 1 << 17
# Two workers get equal shares, and finish within the instructions that lockstep can afford.
_TINY = 2, 2, 4


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_free(name: str, entry: dict[str, Any]) -> bool:
    """Whether no `draw` and no clause says what the tensor holds."""
    return name not in entry.get("draw", ()) and all(name not in c["elements"] for c in entry["clauses"])


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """[elements, bytes of one]."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).view(tensor.numel(), tensor.element_size())


def laid_out(values: torch.Tensor, param: Param) -> torch.Tensor:
    """A dense copy that the runtime will pass to the kernel as it is."""
    order = list(range(values.ndim))
    if param.layout == _CHANNELS_LAST and 3 <= values.ndim <= 5:
        order.append(order.pop(0 if values.ndim == 3 else 1))
    return torch.empty_permuted(values.shape, order, dtype=values.dtype).copy_(values)


def _random_values(like: torch.Tensor, span: list[float] | None, generator: torch.Generator) -> torch.Tensor:
    if like.dtype == torch.float4_e2m1fn_x2:
        return torch.randint(256, like.shape, generator=generator, dtype=torch.uint8).view(like.dtype)
    if like.dtype.is_floating_point or like.dtype.is_complex:
        if span:
            return (torch.rand(like.shape, generator=generator) * (span[1] - span[0]) + span[0]).to(
                like.dtype
            )
        return torch.randn(
            like.shape, generator=generator, dtype=torch.complex64 if like.is_complex() else None
        ).to(like.dtype)
    if like.dtype == torch.bool:
        return torch.rand(like.shape, generator=generator) < 0.7
    low, high = span or (max(torch.iinfo(like.dtype).min, -128), 127)
    return torch.randint(int(low), int(high) + 1, like.shape, generator=generator).to(like.dtype)


def _made(
    definition: Definition,
    code: str,
    drawn: Drawn,
    like: torch.Tensor,
    generator: torch.Generator,
    has_own_sizes: bool,
) -> torch.Tensor:
    """Runs an entry's `draw` expression."""
    operators = getattr(torch.ops, definition.name.partition("::")[0])
    scope = {name: getattr(operators, name) for name in operators} | drawn.names | {"torch": torch}
    torch.manual_seed(int(torch.randint(1 << 62, (), generator=generator)))
    try:
        made = torch.as_tensor(eval(code, scope))
        return torch.empty(made.shape if has_own_sizes else like.shape, dtype=like.dtype).copy_(made)
    except Exception as error:
        raise Undrawable(f"`draw` failed on {code}: {error}") from error


def _strides(shape: torch.Size, param: Param, rng: random.Random) -> list[int]:
    needs = param.layout if param.flags & abi.NOCOPY else None
    style = rng.choice(("dense", "dense", "padded", "permuted", "stepped", "channels"))
    order = list(range(len(shape)))
    if needs == _CHANNELS_LAST or (style == "channels" and needs not in (_CONTIGUOUS, _DENSE_LAST)):
        style = "dense"
        if 3 <= len(shape) <= 5:
            order.append(order.pop(0 if len(shape) == 3 else 1))
    elif needs == _CONTIGUOUS:
        style = "dense"
    elif style == "permuted":
        movable = order[:-1] if needs == _DENSE_LAST else order
        order[: len(movable)] = rng.sample(movable, len(movable))
    strides, step = [0] * len(shape), 2 if style == "stepped" and needs != _DENSE_LAST else 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * max(shape[dim], 1) + (3 if style == "padded" else 0)
    return strides


@dataclass
class Placed:
    name: str
    written: bool
    tensor: torch.Tensor
    buffer: torch.Tensor
    original: torch.Tensor

    def restore(self) -> None:
        self.buffer.copy_(self.original)

    def replace(self, values: torch.Tensor) -> None:
        self.restore()
        self.tensor.copy_(values)
        self.original.copy_(self.buffer)

    def stray_write(self) -> str | None:
        if torch.equal(self.buffer.view(torch.uint8), self.original.view(torch.uint8)):
            return None
        changed = (bytes_of(self.buffer) != bytes_of(self.original)).any(1)
        inside = changed.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset())
        if inside.any() and not self.written:
            return f"undeclared write: {self.name} changed, but the schema does not mark it Tensor(a!)"
        inside.fill_(False)
        return (
            f"write out of bounds: memory beside the elements of {self.name} changed"
            if changed.any()
            else None
        )


class Inputs:
    def __init__(
        self,
        definition: Definition,
        entry: dict[str, Any],
        drawn: Drawn,
        rng: random.Random | None,
        seed: int,
    ) -> None:
        """With no `rng`, every tensor is aligned, and has the layout that its kernel asks for."""
        self.placed: list[Placed] = []
        generator = torch.Generator().manual_seed(seed)

        def place(name: str, param: Param, has_own_sizes: bool, like: torch.Tensor) -> torch.Tensor:
            if name in drawn.elements:
                values = torch.tensor(drawn.elements[name], dtype=like.dtype).view(like.shape)
            elif name in entry.get("draw", ()):
                values = _made(definition, entry["draw"][name], drawn, like, generator, has_own_sizes)
                like = values
            else:
                values = _random_values(like, entry["ranges"].get(name), generator)
            strides = _strides(like.shape, param, rng) if rng else laid_out(values, param).stride()
            span = (
                1 + sum((n - 1) * stride for n, stride in zip(like.shape, strides, strict=True))
                if like.numel()
                else 0
            )
            # All ones is NaN in every float format, so a stray read shows in the result.
            buffer = torch.full(
                ((span + 2 * _BAND + 1) * like.element_size(),),
                1 if like.dtype == torch.bool else 255,
                dtype=torch.uint8,
            ).view(like.dtype)
            tensor = buffer.as_strided(like.shape, strides, _BAND + (rng.randrange(2) if rng else 0)).copy_(
                values
            )
            self.placed.append(Placed(name, param.written, tensor, buffer, buffer.clone()))
            return tensor

        # A `draw` decides the sizes that the contract leaves free. If that breaks it, the draw is broadcast.
        params = definition.signature.arguments
        for has_own_sizes in ("draw" in entry, False):
            self.placed.clear()
            self.values = [
                map_tensors(functools.partial(place, argument["name"], param, has_own_sizes), value)
                for argument, param, value in zip(entry["arguments"], params, drawn.values, strict=True)
            ]
            with contextlib.suppress(RuntimeError):
                if has_own_sizes:
                    check_shapes(definition.native, params, self.values)
                break

    def restore(self) -> list[Any]:
        for placed in self.placed:
            placed.restore()
        return self.values

    def copies(self, widen: bool) -> list[Any]:
        def copy(t: torch.Tensor) -> torch.Tensor:
            if widen and is_inexact(t) and t.dtype != torch.float4_e2m1fn_x2:
                return widened(t).clone()
            return t.clone()

        return [map_tensors(copy, value) for value in self.restore()]


def draw_case(
    entry: dict[str, Any],
    seed: int,
    number: int,
    redraw: int = 0,
    aligns: bool = False,
    is_tiny: bool = False,
) -> tuple[Drawn, Inputs]:
    """The samples come first. After them dtypes take turns, and one case in six may be empty and one long.

    A device's kernel often has a path of its own for round sizes at aligned addresses, which chance seldom
    finds. With `aligns`, two cases in five are for that path."""
    definition = operator_named(entry["name"]).definition
    rng = random.Random(f"{seed} {entry['name']} {number}" + "'" * redraw)
    is_sample = number < len(entry["samples"]) and not is_tiny
    aligned = is_tiny or (aligns and number % 5 in (0, 3))
    sizes = (
        _TINY
        if is_tiny
        else (0, 0, 0, *SMALL)
        if number % 6 == 5 and not is_sample
        else ROUND
        if aligned
        else SMALL
    )
    preferred, turn = {}, number
    for name, described in entry["names"].items():
        if described["choices"] and not is_sample:
            turn, index = divmod(turn, len(described["choices"]))
            preferred[name] = described["choices"][(index + number // 12) % len(described["choices"])]
    drawer = Drawer(entry, definition, rng, sizes, 1 << 28 if is_sample else _MOST_ELEMENTS)
    drawer.wants_long = number % 6 == 2 and not is_tiny
    drawn = drawer.draw(entry["samples"][number] if is_sample else {}, preferred, *([400] if is_tiny else []))
    return drawn, Inputs(definition, entry, drawn, None if aligned else rng, rng.getrandbits(32))

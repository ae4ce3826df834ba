"""The pages of a model's keys and values, its recurrent states, and the packed batch that reads them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ferrule._capture import tracer
from ferrule._capture.arguments import STATEFUL, Arguments
from ferrule._capture.record import storable
from ferrule._torch.builtin import ops
from ferrule.models.caches.buffer import KVBuffer, Storage, unbalanced


class Shape(NamedTuple):
    """Of what one call of attention keeps for a token."""

    heads: int
    width: int
    storage: Storage

    @property
    def bytes(self) -> int:
        size = self.storage.dtype.itemsize if self.storage.dtype else 0
        return 2 * self.heads * (self.width * size + 5 * (size == 1))


class State(NamedTuple):
    """What one call of a recurrence keeps for a sequence."""

    sizes: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


class Pages:
    """A buffer for each call of attention, whose batch rows are pages, and a pool for each recurrence."""

    def __init__(self, buffers: Sequence[KVBuffer], pools: Sequence[Tensor] = ()) -> None:
        self.buffers, self.pools = buffers, pools
        self.tensors = [pair for buffer in self.buffers for pair in buffer.state()]
        self.tensors += [(pool, tuple(range(pool.ndim))) for pool in pools]
        self.key = tuple(
            (buffer.dtype, *(balance is None for balance in buffer.balances)) for buffer in self.buffers
        )

    @storable
    def state(self) -> list[Any]:
        return self.tensors


def new_buffers(shapes: Sequence[Shape], count: int, size: int) -> list[KVBuffer]:
    return [
        KVBuffer(count, size, heads, (width, width), storage, torch.float32)
        for heads, width, storage in shapes
    ]


def new_pools(states: Sequence[State], count: int) -> list[Tensor]:
    """NumPy's zeros take memory only as they are used."""
    with torch.inference_mode(False):
        zeros = [torch.from_numpy(numpy.zeros(count * state.bytes + 64, numpy.uint8)) for state in states]
        return [
            own[-own.data_ptr() % 64 :][: count * state.bytes].view(state.dtype).view(count, *state.sizes)
            for own, state in zip(zeros, states, strict=True)
        ]


def _key(pages: Pages, arguments: Arguments) -> Hashable:
    arguments.parts.append(pages)
    return pages.key


STATEFUL[Pages] = _key


class Call(NamedTuple):
    """Of attention, in a trial."""

    layer: int | None
    key: Tensor
    value: Tensor
    width: int
    window: int | None


@dataclasses.dataclass
class Trial:
    """Stands in for pages, to learn what a model would ask of them."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    states: list[State] = dataclasses.field(default_factory=list)
    results: list[Tensor] = dataclasses.field(default_factory=list)  # of its recurrences
    expected: list[Tensor] = dataclasses.field(
        default_factory=list
    )  # those of the same tokens in another trial
    masks: list[tuple[Tensor, int | None]] = dataclasses.field(
        default_factory=list
    )  # causal, with their windows

    def note(self, result: Tensor, state: Tensor) -> Tensor:
        """PyTorch's last bits of a narrow gate depend on the number of rows, and rounded inputs would magnify
        that. So a result that is as expected but for rounding becomes just that."""
        self.states.append(State(tuple(state.shape[1:]), state.dtype))
        self.results.append(result)
        wanted = self.expected.pop(0) if self.expected else result
        own = result[:, -wanted.shape[1] :]  # a cache pads a short prompt
        if (own - wanted).norm() <= max(torch.finfo(result.dtype).eps, 1e-5) * wanted.norm():
            own.copy_(wanted.clone())
        return result


@dataclasses.dataclass
class Batch:
    """While it is current, attention ignores the model's masks and attends its pages."""

    pages: Pages | Trial
    places: tuple[Tensor, Tensor, Tensor]  # the block tables, and each token's sequence and position
    prompt_lengths: Tensor
    mask: Tensor | None  # what the model is given, so that it makes none
    adapters: dict[str, Tensor] | None  # for each token, 0 if it uses the adapter, and else -1
    links: tuple[Tensor, ...] = ()  # each sequence's source among the states, and each token's target
    calls: int = 0
    recurrences: int = 0

    def is_in_prompt(self) -> Tensor:
        return self.places[2] < self.prompt_lengths[self.places[1]]

    def recur(self, name: str, inputs: Sequence[Any], options: Sequence[Any]) -> tuple[Tensor, Any]:
        """Calls that operator's packed form. In a trial, each token is a sequence."""
        packed = getattr(ops, f"packed_{name}")
        if isinstance(self.pages, Trial):
            state, apart = getattr(ops, name)(*inputs, None, *options)[1], torch.arange(inputs[0].shape[1])
            result = packed(*inputs, state, apart, *[torch.full_like(apart, -1)] * 2, *options)
            return self.pages.note(result, state), state
        pool, self.recurrences = self.pages.pools[self.recurrences], self.recurrences + 1
        return packed(*inputs, pool, self.places[1], *self.links, *options), None

    def stands_for(self, mask: Any, window: int | None) -> bool:
        """Whether that is the batch's mask, or one with this window that the model made in a trial."""
        if self.mask is not None or not isinstance(self.pages, Trial):
            return mask is self.mask
        return any(mask is made and window == own for made, own in self.pages.masks)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **options: Any) -> Tensor:
        """Each is [tokens, heads, width]."""
        if isinstance(self.pages, Trial):
            return query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)
        buffer, self.calls = self.pages.buffers[self.calls], self.calls + 1
        key = key if buffer.key_offsets is None else key - buffer.key_offsets[0]
        for half, rows in enumerate((key, value)):
            for new, part in buffer.rounded(half, rows):
                ops.update_pages(new, part, *self.places)
        options["prompt_lengths"] = self.prompt_lengths
        if buffer.dtype != torch.int8:
            query = query if query.dtype == buffer.dtype else query.float()
            return ops.paged_attention(query, buffer.keys, buffer.values, *self.places, scale, **options)
        queries = ops.quantize_per_token(unbalanced(query.float(), buffer.balances[0]))
        for name, (_, zero_points, scales) in zip(
            "qkv", (queries, buffer.parts(0), buffer.parts(1)), strict=True
        ):
            options |= {f"{name}_zero_points": zero_points, f"{name}_scales": scales}
        out = ops.quantized_paged_attention(
            queries[0], buffer.keys, buffer.values, *self.places, scale, **options
        )
        return unbalanced(out, buffer.balances[1])


_batch: contextvars.ContextVar[Batch | None] = contextvars.ContextVar("batch", default=None)


def current() -> Batch | None:
    return None if torch.compiler.is_compiling() else _batch.get()


def outside(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it with no batch current."""
    token = _batch.set(None)
    try:
        return function(*args)
    finally:
        _batch.reset(token)


@contextlib.contextmanager
def attending(batch: Batch) -> Iterator[None]:
    pages = batch.pages if isinstance(batch.pages, Pages) else None
    if pages and (trace := tracer.current()):
        trace.read(pages, Pages.state)
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)
    if pages and (batch.calls, batch.recurrences) != (len(pages.buffers), len(pages.pools)):
        raise RuntimeError("the model no longer calls the attention and the recurrences that it did")

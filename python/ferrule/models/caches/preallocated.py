"""A KV cache that is written in place, where transformers' default copies itself at every token."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    StaticCache,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

from ferrule._capture import tracer
from ferrule._capture.arguments import STATEFUL, Arguments
from ferrule._capture.nodes import Abandon, Unfit
from ferrule._capture.record import storable
from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.caches import states
from ferrule.models.caches.buffer import PLAIN, KVBuffer, Storage

_LEAST_SPARE_ROWS = 256
_EMPTY_LAYER = getattr(cache_utils, "DummyLayer", None)
# What this release of transformers calls a model's cache.
KEYWORD = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


class _Extent(NamedTuple):
    """A layer's counts, which are symbols under a trace."""

    length: int
    dropped: int
    visible: int
    is_bound: bool = False  # the trace has the buffer's tensors
    is_updated: bool = False


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` show the rows in use of a buffer, which grows by half when it fills. Tensors that
    are assigned to them move into a new buffer at the next write. So do the rows of a buffer of which someone
    still holds a view, since in transformers' layers a write leaves earlier tensors alone.

    Under a trace, all that it gives comes from `trace.read`, and it grows only by `trace.commit`."""

    buffer: KVBuffer | None = None
    length = 0  # rows in use
    dropped = 0  # positions before the first row
    storage, balances, key_offsets = PLAIN
    model_dtype, device = torch.float32, torch.device("cpu")
    assigned: tuple[Tensor | None, ...] | None = None
    may_be_shared = False  # the next write must ask the buffer
    copies: tuple[Tensor, ...] | None = None  # of int8 rows, as `keys` and `values` gave them

    def __copy__(self) -> PreallocatedLayer:
        """A shallow copy would append to the same rows as the original."""
        return copy.deepcopy(self)

    @property
    def is_initialized(self) -> bool:
        return bool(self.get_seq_length())

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        """It follows the length."""

    @storable
    def _counts(self) -> list[Any]:
        return [self.length, self.dropped, self.visible_rows(self.length)]

    @storable
    def held(self) -> list[Any]:
        self.take_edits()
        keys, values = self.assigned or (None, None)
        if self.length and keys is not None and values is not None:
            self.reserve(len(keys), 0, keys.shape[1], (keys.shape[3], values.shape[3]), keys.dtype)
        return self._counts() + (self.buffer.state() if self.buffer else [])

    @storable
    def _reserved(self, *wanted: Any) -> list[Any]:
        state = self.reserve(*wanted).state()
        return self._counts() + state

    @storable
    def _grow(self, count: int) -> None:
        self.length += count

    def _traced(self, trace: tracer.Tracer, function: Any, *arguments: Any) -> _Extent:
        length, dropped, visible, *tensors = trace.read(self, function, *arguments)
        extent = trace.notes["extent", id(self)] = _Extent(length, dropped, visible, bool(tensors))
        return extent

    def extent(self, with_rows: bool = False) -> _Extent:
        trace = tracer.current()
        if not trace:
            return _Extent(*self._counts())
        known = trace.notes.get(("extent", id(self)))
        if known and (known.is_bound or not with_rows):
            return known
        return self._traced(trace, PreallocatedLayer.held if with_rows else PreallocatedLayer._counts)

    def half(self, index: int) -> Tensor | None:
        length = self.extent(with_rows=True).length
        if self.assigned:
            return self.assigned[index]
        return self.buffer.read(index, 0, length, self.model_dtype) if self.buffer else None

    def _refuse_trace(self) -> None:
        if tracer.current():
            raise Abandon("it rearranges its cache")

    def assign(self, keys: Tensor | None, values: Tensor | None) -> None:
        self._refuse_trace()
        self.assigned, self.buffer, self.copies = (keys, values), None, None
        self.length = keys.shape[2] if keys is not None and keys.ndim == 4 else 0

    def _get(self, index: int) -> Tensor | None:
        if tracer.current():
            return self.half(index)
        buffer, self.may_be_shared = self.buffer, True
        if buffer and buffer.dtype == torch.int8 and not self.copies:
            self.copies = tuple(buffer.read(half, 0, self.length, self.model_dtype) for half in range(2))
        rows, skipped = self.copies[index] if self.copies else self.half(index), self.rows_past_window()
        return rows[:, :, skipped:] if skipped and rows is not None else rows

    def _set(self, index: int, rows: Tensor | None) -> None:
        self._refuse_trace()
        halves = [rows if half == index else self._get(half) for half in range(2)]
        self.dropped += self.rows_past_window()
        self.assign(*halves)

    keys = property(lambda self: self._get(0), lambda self, keys: self._set(0, keys))
    values = property(lambda self: self._get(1), lambda self, values: self._set(1, values))

    def take_edits(self) -> None:
        """Copies that were only read are dropped, so that nothing is rounded twice."""
        copies, self.copies = self.copies, None
        if copies and self.buffer:
            held = (self.buffer.read(half, 0, self.length, self.model_dtype) for half in range(2))
            if not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(copies, held, strict=True)):
                self.assign(*copies)

    def rows_past_window(self) -> int:
        return 0

    def _is_shared(self) -> bool:
        self.take_edits()
        self.may_be_shared = self.buffer is not None and self.buffer.is_shared()
        return self.may_be_shared

    def reserve(
        self, batch: int, count: int, heads: int, widths: tuple[int, int], dtype: torch.dtype
    ) -> KVBuffer:
        """A buffer with `count` free rows after those in use."""
        is_shared = self.may_be_shared and self._is_shared()
        buffer = self.buffer
        fits = (
            buffer
            and self.length + count <= buffer.capacity
            and buffer.batch == batch
            and buffer.heads == heads
        )
        if buffer and fits and not is_shared:
            return buffer
        held = buffer.keys.transpose(1, 2) if buffer else self.half(0)
        if (
            self.length
            and held is not None
            and (held.shape[:2], held.shape[3]) != ((batch, heads), widths[0])
        ):
            raise ValueError(
                f"the cache must hold {batch} sequences of {heads} heads of width {widths[0]}, "
                f"got {held.shape[0]} of {held.shape[1]} of width {held.shape[3]}"
            )
        skipped = self.rows_past_window()
        end = self.length - skipped + count
        new = KVBuffer(
            batch,
            end + max(end // 2, _LEAST_SPARE_ROWS),
            heads,
            widths,
            Storage(self.storage, self.balances, self.key_offsets),
            dtype,
        )
        if self.length and buffer:
            new.key_offsets = buffer.key_offsets
            for old, part in zip(buffer.all_parts(), new.all_parts(), strict=True):
                ops.update_cache(old[:, skipped : self.length], part, 0)
        for half, rows in enumerate(self.assigned or ()):
            if self.length and rows is not None:
                new.write(half, rows[:, :, skipped:].detach(), 0)
        self.buffer, self.assigned, self.model_dtype = new, None, dtype
        self.length, self.dropped = self.length - skipped, self.dropped + skipped
        return new

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        new = (key_states, value_states)
        batch, heads, count, width = key_states.shape
        if torch.compiler.is_compiling() or key_states.requires_grad or value_states.requires_grad:
            self.take_edits()
            begin, old = self.rows_past_window(), [self.half(i) if self.length else None for i in range(2)]
            keys, values = (
                rows if kept is None else torch.cat([kept[:, :, begin:].to(rows.dtype), rows], 2)
                for kept, rows in zip(old, new, strict=True)
            )
            self.assign(keys, values)
            self.device, self.dropped = keys.device, self.dropped + begin
            begin = self.length - count - self.visible_rows(self.length - count)
            return keys[:, :, begin:], values[:, :, begin:]
        wanted = batch, count, heads, (width, value_states.shape[3]), key_states.dtype
        trace = tracer.current()
        if trace:
            if trace.notes.get(("extent", id(self)), _Extent(0, 0, 0)).is_updated:
                raise Abandon("it updates a layer of its cache twice")
            extent = self._traced(trace, PreallocatedLayer._reserved, *wanted)
            trace.notes["extent", id(self)] = extent._replace(length=extent.length + count, is_updated=True)
        else:
            self.reserve(*wanted)
            extent = self.extent()
        buffer, (length, _, visible, *_) = self.buffer, extent
        assert buffer
        buffer.write(0, key_states, length)
        buffer.write(1, value_states, length)
        if trace:
            trace.commit(self, PreallocatedLayer._grow, count)
        else:
            self._grow(count)
        keys, values = (
            buffer.read(half, length - visible, length + count, key_states.dtype) for half in range(2)
        )
        return keys, values

    def visible_rows(self, length: int) -> int:
        """How many of `length` earlier rows the next query may attend."""
        return length

    def get_seq_length(self) -> int:
        extent = self.extent()
        return extent.dropped + extent.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length, dropped, visible, _, is_updated = self.extent()
        visible = self.visible_rows(length) if is_updated else visible
        return visible + query_length, dropped + length - visible

    def reset(self) -> None:
        self.assign(None, None)
        self.dropped = 0

    def crop(self, tokens_to_remove: int) -> None:
        self._refuse_trace()
        if tokens_to_remove > 0:
            raise ValueError(f"crop: tokens_to_remove must be negative or 0, got {tokens_to_remove}")
        length = max(self.length + int(tokens_to_remove), 0)
        if self.dropped and length < self.visible_rows(self.dropped + length):
            raise RuntimeError(
                "crop: the window has slid past those rows; call activate_past_recording first"
            )
        if self.assigned and self.length:
            self.assign(*(None if rows is None else rows[:, :, :length] for rows in self.assigned))
        self.copies = self.copies and tuple(rows[:, :, :length] for rows in self.copies)
        self.length, self.may_be_shared = length, True

    def reorder_cache(self, beam_idx: Any) -> None:
        self._refuse_trace()
        self.take_edits()
        if not self.buffer or len(beam_idx) != self.buffer.batch:
            return DynamicLayer.reorder_cache(self, beam_idx)
        self.may_be_shared = True
        buffer = self.reserve(self.buffer.batch, 0, self.buffer.heads, self.buffer.widths, self.model_dtype)
        moved = (beam_idx != torch.arange(len(beam_idx))).nonzero()[:, 0]
        if buffer.key_offsets is not None and len(buffer.key_offsets) > 1:  # in a cache that 0.2.0 stored
            buffer.key_offsets[moved] = buffer.key_offsets[beam_idx[moved]]
        for part in buffer.all_parts() if len(moved) else ():
            part[moved, : self.length] = part[beam_idx[moved], : self.length]


class SlidingLayer(PreallocatedLayer, DynamicSlidingWindowLayer):
    """Rows that have left the window are dropped when the buffer fills."""

    @property
    def cumulative_length(self) -> int:
        return self.get_seq_length()

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self._refuse_trace()
        self.dropped = int(length) - self.length

    def visible_rows(self, length: int) -> int:
        return min(length, self.sliding_window - 1)

    def rows_past_window(self) -> int:
        return 0 if self.record_past else self.length - self.visible_rows(self.length)


class _AlsoRecurrent(PreallocatedLayer):
    """Transformers' layers of both kinds name each base's method, so ours would be passed over."""

    def reset(self: Any) -> None:
        cache_utils.LinearAttentionLayer.reset(self)
        super().reset()

    def crop(self: Any, tokens_to_remove: int) -> None:
        cache_utils.LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reorder_cache(self: Any, beam_idx: Any) -> None:
        cache_utils.LinearAttentionLayer.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)


_ADOPTED: dict[type, type[PreallocatedLayer]] = {
    DynamicLayer: PreallocatedLayer,
    DynamicSlidingWindowLayer: SlidingLayer,
}
_OF_ROWS = """buffer length dropped storage balances key_offsets model_dtype assigned may_be_shared copies
is_initialized cumulative_length _sliding_window_tensor"""
WITH_STATES: dict[str, type] = {}  # the layers that have both rows and states, by their stock classes' names
# Our classes, before and after the stock one among the bases.
_BASES: list[tuple[str, list[type], list[type]]] = [
    ("LinearAttentionAndFullAttentionLayer", [_AlsoRecurrent], []),
    ("LinearAttentionAndSlidingWindowAttentionLayer", [_AlsoRecurrent, SlidingLayer], []),
    ("DynamicCompressedLayer", [], [PreallocatedLayer]),
    ("DynamicSlidingWindowCompressedLayer", [], [SlidingLayer]),
]
for _name, _before, _after in _BASES:
    if _stock := getattr(cache_utils, _name, None):
        _kind = type(_name, (*_before, _stock, *_after), {"__module__": __name__})
        _ADOPTED[_stock] = WITH_STATES[_name] = _kind
        states.HOLDERS[_kind] = frozenset(_OF_ROWS.split())


def _adopt_layer(layer: Any, storage: Storage) -> None:
    if type(layer) in _ADOPTED:
        seen, keys, values = layer.get_seq_length(), vars(layer).pop("keys"), vars(layer).pop("values")
        layer.__class__ = _ADOPTED[type(layer)]
        layer.assign(keys, values)
        layer.dropped = seen - layer.length
    if isinstance(layer, PreallocatedLayer):
        layer.take_edits()
        if layer.buffer and not storage.matches(Storage(layer.storage, layer.balances)):
            layer.assign(
                *(
                    layer.buffer.read(half, 0, layer.length, layer.model_dtype).to(layer.model_dtype)
                    for half in range(2)
                )
            )
        layer.storage, layer.balances, layer.key_offsets = storage
    elif storage.dtype and isinstance(layer, CacheLayerMixin):
        raise ValueError(f"kv_cache={storage.dtype} cannot be used with a cache of {type(layer).__name__}")


def adopt(
    cache: Any,
    dtype: torch.dtype | None,
    layers: int,
    storages: Mapping[int, Storage] | None = None,
) -> None:
    """Changes the layers of a DynamicCache in place. Other kinds stay as they are, and work."""
    if isinstance(cache, EncoderDecoderCache):
        # The encoder's rows are read at every step and written once, so only a smaller view is worth having.
        adopt(cache.cross_attention_cache, None if dtype is torch.int8 else dtype, layers)
        cache = cache.self_attention_cache
    if not isinstance(cache, DynamicCache) or cache.offloading:
        if dtype:
            raise ValueError(
                f"kv_cache={dtype} needs a DynamicCache with no offloading, got {type(cache).__name__}"
            )
        return
    _know_cache(type(cache))
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), layers)]
    usual = Storage(dtype)
    for index, layer in enumerate(cache.layers):
        storage = storages.get(index, usual) if storages else usual
        if not (
            type(layer) is PreallocatedLayer
            and layer.storage is storage.dtype
            and layer.balances is storage.balances
            and layer.key_offsets is storage.key_offsets
        ):
            _adopt_layer(layer, storage)


class PreallocatedCache(DynamicCache):
    """What an accelerated model makes of any DynamicCache that it is given."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self, None, 0)


def _cache_key(cache: Any, arguments: Arguments) -> Hashable:
    layers: list[Any] = cache.layers
    arguments.holders += [vars(cache), layers]
    arguments.parts += layers
    key: list[Hashable] = [
        (name, value if isinstance(value, type) else arguments.add(value))
        for name, value in vars(cache).items()
        if name != "layers"
    ]
    for layer in layers:
        kind = type(layer)
        if kind is _EMPTY_LAYER:
            key.append(arguments.add(vars(layer)))
            continue
        if kind in states.HOLDERS:
            key.append(states.key_of(layer, arguments))
            if not isinstance(layer, PreallocatedLayer):
                continue
        elif kind is not PreallocatedLayer and kind is not SlidingLayer:
            raise Unfit(f"its cache has a {kind.__name__}")
        if layer.assigned and private.needs_grad(layer.assigned, {}):
            raise Unfit("it needs gradients")
        of_keys, of_values = layer.balances
        window = kind is SlidingLayer and (layer.sliding_window, layer.record_past)
        key.append((layer.storage, of_keys is None, of_values is None, window))
    return tuple(key)


def _two_caches_key(cache: EncoderDecoderCache, arguments: Arguments) -> Hashable:
    arguments.holders.append(vars(cache))
    arguments.tables.append(cache.is_updated)
    return arguments.add({name: value for name, value in vars(cache).items() if name != "is_updated"})


def _know_cache(kind: type) -> None:
    """A model of transformers may have a class of its own, with more states."""
    if (
        kind not in STATEFUL
        and issubclass(kind, DynamicCache)
        and kind.__module__.startswith("transformers.models.")
    ):
        STATEFUL[kind], states.HOLDERS[kind] = _cache_key, frozenset({"layers"})


STATEFUL.update(dict.fromkeys((DynamicCache, PreallocatedCache, StaticCache), _cache_key))
STATEFUL[EncoderDecoderCache] = _two_caches_key

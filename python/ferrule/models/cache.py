"""A KV cache that is written in place, where transformers' default copies itself at every token."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

import ferrule

_LEAST_SPARE_ROWS = 256


def _append(room: Tensor | None, used: Tensor | None, new: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the allocation and its part in use, both [B, H, L, D]."""
    length = used.shape[2] if used is not None and used.ndim == 4 else 0
    end = length + new.shape[2]
    # Beam search and the like assign a new tensor to the part in use, which then has to move in.
    in_place = room is not None and used is not None and length > 0 and used.is_set_to(room[:, :, :length])
    if (
        room is None
        or not in_place
        or end > room.shape[2]
        or room.is_inference() != torch.is_inference_mode_enabled()
    ):
        room = new.new_empty(*new.shape[:2], end + max(end // 2, _LEAST_SPARE_ROWS), new.shape[3])
        if used is not None and length:
            ferrule.ops.update_cache(used.transpose(1, 2), room.transpose(1, 2), 0)
    ferrule.ops.update_cache(new.transpose(1, 2), room.transpose(1, 2), length)
    return room, room[:, :, :end]


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of allocations that grow by half when they fill."""

    key_room: Tensor | None = None
    value_room: Tensor | None = None

    def __copy__(self) -> PreallocatedLayer:
        """A shallow copy would append to the same rows as the original."""
        return copy.deepcopy(self)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or key_states.requires_grad or value_states.requires_grad:
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.key_room, keys = _append(self.key_room, self.keys, key_states)
        self.value_room, values = _append(self.value_room, self.values, value_states)
        self.keys, self.values = keys, values
        return keys, values


def _adopt(cache: Any) -> None:
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = PreallocatedLayer
    for layer in cache.layers:
        if type(layer) is DynamicLayer:
            layer.__class__ = PreallocatedLayer


class PreallocatedCache(DynamicCache):
    """What an accelerated model makes of any DynamicCache that it is given."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _adopt(self)


def adopt_caches(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. Other kinds of cache stay as they are, and work."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache) and not torch.compiler.is_compiling():
            _adopt(value)
